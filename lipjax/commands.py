"""What `lipjax audit` and `lipjax bound` do. Progress goes to stderr, results to stdout."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

import lipjax
from lipjax.auditing import report, wording
from lipjax.errors import InputError
from lipjax.execution import Model, as_logits
from lipjax.holdout import Request, layout, read_holdout

BELOW_REQUIREMENT = 1
_NOISE = 1e-12  # In floats, 1.1 / 100 exceeds 11 / 1000. One example counts for far more.


def bound(options: argparse.Namespace) -> int:
    """Print the layer table."""
    model, shape = _load(options)
    f = _normalising(model, shape, options)
    x = np.zeros((1, *shape), np.float32)
    print(
        lipjax.upper_bound(f, x, norm=options.norm, method="tight" if options.tight else "default")
    )
    return 0


def audit(options: argparse.Namespace) -> int:
    """Audit the model, print the summary and write the report."""
    out = None if options.out is None else Path(options.out).expanduser()
    if out:
        report.check_destination(out)
    model, shape = _load(options)
    data = read_holdout(options.data, _request(options, model, shape))
    f = _normalising(model, shape, options)
    notes = (*data.notes, *_model_notes(model, options), *_rounding_notes(data.x, options))
    data = dataclasses.replace(data, notes=notes)
    options.eps = sorted(set(options.eps))
    result = lipjax.audit(
        f,
        data.x,
        data.y,
        eps=options.eps,
        norm=options.norm,
        clip=data.clip,
        method="tight" if options.tight else "pairwise",
        attack=options.attack,
        steps=options.steps,
        confidence=options.confidence,
        key=jax.random.key(options.seed),
        progress=True,
    )
    print(*data.notes, "", result, sep="\n", flush=True)
    if out:
        files = getattr(model, "files", [Path(options.model).expanduser()])
        settings = {name: value for name, value in vars(options).items() if name != "command"}
        if earlier := report.write_report(out, result, data, files, settings):
            print(f"The earlier report is now in {earlier}")
        print(f"Report: {out / report.PAGE}")

    worst = result.tallies[-1]
    if options.require is not None and worst.certified_accuracy < options.require - _NOISE:
        print(
            f"FAILED: certified accuracy at radius {wording.radius_name(worst.eps)} is "
            f"{wording.percent_at_least(worst.certified_accuracy)}, below the required "
            f"{100 * options.require:g}%."
        )
        return BELOW_REQUIREMENT
    return 0


def _model_notes(model: Any, options: argparse.Namespace) -> list[str]:
    notes = []
    if options.mean or options.std:
        notes.append("The model was given (x - mean) / std; radii are in the units of x.")
    if (stored := getattr(model, "stored_dtype", np.float32)) != np.float32:
        notes.append(f"The model is stored in {stored}; the results are for it run in float32.")
    return notes


def _rounding_notes(x: np.ndarray, options: argparse.Namespace) -> list[str]:
    """Warn if reading the data as float32 can move an example by a hundredth of a radius."""
    sizes = np.maximum(x.max(axis=0), -x.min(axis=0)).ravel()
    move = float(np.linalg.norm(np.spacing(sizes).astype(float) / 2, options.norm))
    if not any(0 < eps < 100 * move for eps in options.eps):
        return []
    return [
        f"The verdicts are for the data and any --mean rounded to float32, which can move an "
        f"example by {wording.at_most(move)}. Subtract large offsets from the data beforehand."
    ]


def _load(options: argparse.Namespace) -> tuple[Any, tuple[int, ...]]:
    if options.output_name is None:
        model = lipjax.load(options.model)
    elif options.model.lower().endswith(".onnx"):
        model = lipjax.load(options.model, output=options.output_name)
    else:
        raise InputError("--output-name is for ONNX models; a checkpoint has one output.")
    shape = tuple(options.input_shape or model.input_shape)
    fits = len(shape) == len(model.input_shape) and all(
        wanted in (None, size) for wanted, size in zip(model.input_shape, shape, strict=True)
    )
    if None in shape or not fits:
        raise InputError(
            f"The model takes examples of shape {model.input_shape}. Give sizes that fit it, "
            "without the batch size, with --input-shape."
        )
    return model, shape


def _request(options: argparse.Namespace, model: Model, shape: tuple[int, ...]) -> Request:
    scores = jax.eval_shape(as_logits(model), jax.ShapeDtypeStruct((2, *shape), np.float32))
    as_given = (
        "scale",
        "flat_order",
        "keys",
        "label_column",
        "features",
        "resize",
        "limit",
        "seed",
    )
    return Request(
        input_shape=shape,
        classes=scores.shape[1],
        class_names=options.classes and _class_names(options.classes),
        clip=_clip(options.clip),
        **{name: getattr(options, name) for name in as_given},
    )


def _clip(ends: list[Any] | None) -> Any:
    if ends is None:
        return "auto"
    if ends == [None]:
        return None
    if len(ends) != 2 or None in ends or not ends[0] < ends[1]:
        raise InputError("--clip takes a low and a higher end, such as '--clip 0 1', or 'none'.")
    return tuple(ends)


def _class_names(words: list[str]) -> list[str]:
    if len(words) == 1 and "," in words[0]:
        words = words[0].split(",")
    elif len(words) == 1:  # No classifier has just one class, so this names a file.
        try:
            words = Path(words[0]).expanduser().read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read --classes as a UTF-8 text file ({error}).") from error
    return [name for word in words if (name := word.strip().removesuffix(","))]


def _normalising(model: Model, shape: tuple[int, ...], options: argparse.Namespace) -> Model:
    """The model with its normalisation inside, so that bounds and radii are in raw units."""
    if not (options.mean or options.std):
        return model
    mean = _per_value("--mean", options.mean or [0], shape, options.flat_order)
    std = _per_value("--std", options.std or [1], shape, options.flat_order)
    return jax.tree_util.Partial(_normalised, model, mean, std)


def _normalised(model: Model, mean: jax.Array, std: jax.Array, x: jax.Array) -> jax.Array:
    with jax.named_scope("normalisation"):
        x = (x - mean) / std
    return model(x)


def _per_value(
    flag: str, given: list[float], shape: tuple[int, ...], order: str | None
) -> np.ndarray:
    """Shape one value, or one per channel or per feature, to broadcast against an example."""
    values, size, axis = (
        np.array(given, np.float32),
        int(np.prod(shape)),
        layout.channel_axis(shape),
    )
    if len(values) == 1:
        return values.reshape(())
    if len(values) == size:
        return values.reshape(shape)
    if axis is not None and len(values) == shape[axis]:
        return values[:, None, None] if axis == 0 else values
    if len(shape) == 1 and order and size % len(values) == 0:
        return (np.repeat if order == "chw" else np.tile)(values, size // len(values))
    raise InputError(
        f"{flag} has {len(values)} values, but the model takes examples of shape {shape}. Give one "
        "value, or one per channel (with --flat-order for a flat input), or one per feature."
    )
