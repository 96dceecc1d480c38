"""One verdict per example (certified, broken or undecided), and a report of them."""

from lipjax.auditing.results import Audit
from lipjax.auditing.verdicts import audit

__all__ = ["Audit", "audit"]
