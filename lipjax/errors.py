"""The errors that lipjax raises. Each message names the cause and the remedy."""


class LipjaxError(Exception):
    """Base of every error that lipjax raises on purpose."""


class InputError(LipjaxError, ValueError):
    """An argument or a file is not what lipjax needs."""


class UnsupportedOperationError(InputError):
    """A model holds an operation for which no Lipschitz bound can be proved."""

    def __init__(self, operation: str, layer: str, reason: str = "") -> None:
        super().__init__(operation, layer, reason)
        self.operation, self.layer, self.reason = operation, layer, reason

    def __str__(self) -> str:
        place = f" in layer '{self.layer}'" if self.layer else ""
        return f"Cannot bound the operation '{self.operation}'{place}. {self.reason}".strip()


class SoundnessError(LipjaxError, RuntimeError):
    """A witness contradicts a proof. This is a fault in lipjax, never a result."""


class TrainingError(LipjaxError, RuntimeError):
    """Training cannot go on."""
