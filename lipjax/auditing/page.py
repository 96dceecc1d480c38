"""The report's HTML page: one file, with no script and nothing to fetch."""

import base64
import dataclasses
import io
import math
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from lipjax.auditing import wording
from lipjax.auditing.results import Audit
from lipjax.holdout import Holdout

_GALLERY = 12
_MOST_ROWS = 40  # Of classes or layers; audit.json has them all.
_LARGEST_THUMBNAIL = 224


def render(result: Audit, data: Holdout, record: dict[str, Any]) -> str:
    """Return the page. `record` is what audit.json holds."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("lipjax.auditing", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {name: item for name, item in vars(wording).items() if callable(item)}
    pages.filters["commas"] = "{:,}".format
    # The page leads with the smallest radius at which there is something to say.
    lead = min(range(len(result.tallies)), key=lambda i: result.tallies[i].eps or math.inf)
    return pages.get_template("page.html").render(
        result=result,
        data=data,
        record=record,
        lead=result.tallies[lead],
        chart=_chart(result),
        layers=_layers(result),
        classes=_classes(record["classes"], lead),
        gallery=_gallery(result, data),
    )


def _chart(result: Audit) -> dict[str, Any]:
    """Both curves, in a unit square whose y axis points down."""
    finite = np.nan_to_num(result.radius, posinf=0)  # A constant model's radius is infinite.
    reach = max(tally.eps for tally in result.tallies) or float(finite.max()) or 1.0
    # The proved curve is known at every radius, so show where it goes.
    width = min(max(1.1 * reach, float(np.quantile(finite, 0.99))), 10 * reach)
    step = _round_step(width / 6)
    width = step * math.ceil(width / step)

    def curve(lengths: np.ndarray, end: float) -> list[tuple[float, float]]:
        radii = np.linspace(0, end, 300)
        lost = np.searchsorted(np.sort(lengths), radii, side="right") / len(lengths)
        return list(zip(radii / width, lost, strict=True))

    return {
        "width": width,
        "ticks": [step * i for i in range(round(width / step) + 1)],
        "certified": curve(result.radius, width),
        "unbroken": curve(result.distance, max(tally.eps for tally in result.tallies)),
    }


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(digit * power for digit in (1, 2, 2.5, 5, 10, 20) if digit * power >= least)


def _layers(result: Audit) -> list[dict[str, Any]]:
    """Factors multiply, so a layer's share is that of its logarithm."""
    layers = result.layers
    logs = np.maximum([layer.log10_factor for layer in layers], -300)
    logs[np.abs(logs) < 1e-4] = 0
    growth = logs[logs > 0].sum()
    shown = np.argsort(-np.abs(logs), kind="stable")[:_MOST_ROWS]
    return [
        {
            "layer": layers[i],
            "share": logs[i] / growth if logs[i] > 0 else None,
            "bar": logs[i] / max(np.abs(logs).max(), math.log10(2)),
        }
        for i in sorted(shown)
    ]


def _classes(classes: list[dict[str, Any]], lead: int) -> list[dict[str, Any]]:
    rows = [{**entry, **entry["radii"][lead]} for entry in classes if entry["examples"]]
    if len(rows) > _MOST_ROWS:
        rows.sort(key=lambda row: -row["broken"] / row["examples"])
    return rows[:_MOST_ROWS]


@dataclasses.dataclass(frozen=True)
class _Exhibit:
    source: str
    truth: str
    answer: str
    distance: float
    images: list[str]  # Before, the change, and after.
    changes: list[tuple[int, float, float]]  # For other data: feature, before, after.


def _gallery(result: Audit, data: Holdout) -> list[_Exhibit]:
    """One broken example of each class, then a second, and so on; the smallest radius first."""
    broken = np.flatnonzero((result.distance > 0) & np.isfinite(result.distance))
    stage = np.searchsorted(np.sort(np.atleast_1d(result.eps)), result.distance[broken])
    by_class = broken[np.lexsort((stage, result.labels[broken]))]
    labels = result.labels[by_class]
    turn = np.arange(len(labels)) - np.searchsorted(labels, labels)
    return [_exhibit(result, data, i) for i in by_class[np.argsort(turn, kind="stable")[:_GALLERY]]]


def _exhibit(result: Audit, data: Holdout, i: int) -> _Exhibit:
    before, after = data.x[i].ravel(), result.inputs[i].ravel()
    change = after - before
    images = []
    if data.pixel_map is not None:
        low, high = data.clip or (before.min(), before.max())
        views = [(view - low) / (high - low or 1) for view in (before, after)]
        views.insert(1, 0.5 + 0.5 * change / np.abs(change).max())
        images = [_png(view[data.pixel_map]) for view in views]
    largest = np.argsort(-np.abs(change), kind="stable")[:3]
    return _Exhibit(
        source=data.files[i] if data.files else f"example {data.rows[i]}",
        truth=data.class_names[result.labels[i]],
        answer=data.class_names[result.adversarial_predictions[i]],
        distance=float(result.distance[i]),
        images=images,
        changes=[(int(j) + 1, float(before[j]), float(after[j])) for j in largest if change[j]],
    )


def _png(values: np.ndarray) -> str:
    pixels = np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8)
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    image.thumbnail((_LARGEST_THUMBNAIL, _LARGEST_THUMBNAIL))
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
