"""What a model would take, and where it would go, from its header alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from typing_extensions import Unpack

from .._loading.hub_names import Preview
from .._loading.placement_report import Placement, joined
from .._loading.plan import MemoryPlan, PlannedContext, plan_replicas
from .._safe.context import Memory, summed
from .._safe.gguf_file import GgufFile
from .._safe.projector import ProjectorError, has_mtmd, measure_projector
from .._safe.threads import background
from .._util.errors import DeviceMemoryError
from .._util.files import StrPath
from .._util.options import declared, resolve, takes
from .inspection import FileInfo, info_of, previews_of
from .model import ModelOptions, planned_context
from .opening import ContextOptions


class _EstimateOptions(ModelOptions, ContextOptions, total=False):
    pass


@dataclass(frozen=True)
class Estimate:
    """How one of a repository's files would run on this machine. `quant` is the word that chooses it.

    `size` is that of its weights, in bytes. `max_length` is the most tokens of a request that the free memory
    would then hold, or 0 if it holds none. There is no `placement` if the GPUs asked for cannot take a layer.
    """

    quant: str | None
    size: int
    max_length: int
    placement: Placement | None
    file: FileInfo = field(repr=False)


@takes(_EstimateOptions)
def estimate(
    path: StrPath,
    quant: str | None = None,
    *,
    revision: str | None = None,
    **options: Unpack[_EstimateOptions],
) -> dict[str, Memory]:
    """Estimate the bytes that a model and one context would take on each device, without loading the weights.

    Of a name on the hub, only the headers are fetched. Takes the options of both. Raises as `Model` does.
    """

    def measure(preview: Preview) -> dict[str, Memory]:
        return summed(
            plan.memory(context) for plan, context in _plans(GgufFile(preview.path), preview, options)
        )

    with previews_of(path, quant, revision, finds_projector=_finds_projector(options)) as previews:
        preview = next(previews)
        return background.run(lambda _task: measure(preview))


@takes(_EstimateOptions)
def estimate_all(
    path: StrPath,
    quant: str | None = None,
    *,
    revision: str | None = None,
    **options: Unpack[_EstimateOptions],
) -> Iterator[Estimate]:
    """Say how each GGUF file of a repository or a folder would run here, or only the one that is named.

    Only the headers are fetched, one as each result is read. The first is of the file that would be loaded
    by default. Takes and raises what `estimate` does.
    """
    with previews_of(
        path, quant, revision, every=True, finds_projector=_finds_projector(options)
    ) as previews:
        for preview in previews:
            yield background.run(partial(_estimate, preview, options))


def _estimate(preview: Preview, options: Mapping[str, Any], _task: object) -> Estimate:
    file = GgufFile(preview.path)
    info, size = info_of(file, preview.label), sum(tensor.size for tensor in file.tensors.values())
    try:
        plans = _plans(file, preview, options)
    except DeviceMemoryError:
        return Estimate(preview.quant, size, 0, None, info)
    placements, lengths = zip(*(plan.outlook(context) for plan, context in plans), strict=True)
    return Estimate(preview.quant, size, min(lengths), joined(placements), info)


def _finds_projector(options: Mapping[str, Any]) -> bool:
    return resolve(_EstimateOptions, options)["mmproj"] is None and has_mtmd()


def _plans(
    file: GgufFile, preview: Preview, options: Mapping[str, Any]
) -> list[tuple[MemoryPlan, PlannedContext]]:
    """Plan each replica, and pair it with the context that the options describe."""
    given = {name: value for name, value in options.items() if name in declared(ContextOptions)}
    checked = resolve(_EstimateOptions, {**options, "mmproj": preview.projector or options.get("mmproj")})
    if preview.projector:
        try:
            measure_projector(GgufFile(preview.projector), checked)
        except ProjectorError:  # the model would load without it
            checked["mmproj"] = None
    plans = plan_replicas(file, checked, partial(planned_context, checked, given))
    return [(plan, planned_context(None, given, number)) for number, plan in enumerate(plans)]
