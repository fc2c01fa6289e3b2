"""What `explain` tells of one convolution, or of one of its neighbours."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

OURS, CUDNN, XLA = "on our kernels", "on cuDNN", "in XLA"
BY_XLA = "by XLA, as "  # How the `how` of a neighbour may start.


class Candidate(NamedTuple):
    engine: str
    microseconds: float
    workspace_bytes: int


class Refusal(NamedTuple):
    engine: str  # empty if the reason holds for all of cuDNN's
    kind: str  # the engine without its settings
    reason: str


@dataclasses.dataclass(frozen=True)
class CudaPlan:
    """What a program for CUDA does, which needs no GPU to tell. Each choice has its reason."""

    route: str  # "native", "xla", "zeros", or "error" if such a program cannot be made
    reason: str = ""
    rewrite: str = ""
    rewrite_reason: str = ""
    dtypes: tuple[str, ...] = ()  # of the engine's operands and result
    dtype_reason: str = ""  # why those are not the call's
    takes_epilogue: bool = False  # if not, it runs in a call of its own or in XLA
    fusion_reason: str = ""  # why not
    workspace_bytes: int = 0
    workspace_reason: str = ""
    kernel_reason: str = ""  # why no kernel of ours races cuDNN


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One pass. The fields from `engine` to `left_out` are set where the handler has a plan."""

    pass_: str  # "fprop", "dgrad", "wgrad", or "lax" for a direct call of lax's convolution
    shapes: str
    dtype: str
    route: str  # on this machine: "native", "xla" or "zeros"
    reason: str = ""  # why no engine is named
    engine: str | None = None
    workspace_bytes: int = 0  # what the program reserves
    candidates: tuple[Candidate, ...] = ()  # those that were timed, fastest first
    refusals: tuple[str, ...] = ()  # `left_out`, as text
    launches: int = 0  # by the handler, in this process; replays of a CUDA graph bypass it
    rewrite: str = ""  # how the layer is reshaped before the engine runs it, if it is
    epilogue: str = ""  # the pointwise operations and the sums that follow it, in words
    fused: bool = False  # whether they run in the convolution's own kernel
    shard: str = ""  # what one device runs, under explicit mesh axes
    stored: bool = False  # whether the engine and the times came from the tuning cache
    left_out: tuple[Refusal, ...] = ()  # engines that could not run it
    name: str = ""  # the layer's, from the name stack or the path to its weights
    source: str = ""  # the file and line that called it
    repeats: int = 1  # how often the `scan`s around it run it
    flops: int = 0  # for one run
    microseconds: float | None = None  # likewise
    estimated: bool = False  # whether any of that time comes from the cost model
    not_joined: tuple[str, ...] = ()  # why what follows it is not part of the call
    on_cuda: CudaPlan = CudaPlan("xla")
    on_gpu: bool = False
    taken_in: tuple[str, ...] = ()  # what has become part of its call
    bytes: int = 0  # of its operands and its result

    @property
    def runs_on(self) -> str:
        """Where it runs in a program for CUDA. Before tuning, a kernel of ours is taken to win its
        race."""
        plan = self.on_cuda
        if plan.route != "native":
            return XLA
        if not plan.dtypes:
            return "tuned for each shard"
        is_ours = "/kernel" in self.engine if self.engine else not plan.kernel_reason
        return OURS if is_ours else CUDNN

    @property
    def label(self) -> str:
        return self.name or self.source or "(no name)"

    def notes(self) -> list[str]:
        """What a user may want to change, or to know the reason for."""
        plan, notes = self.on_cuda, []
        if self.shard:
            notes.append(f"on each device: {self.shard}")
        if self.taken_in:
            notes.append(f"fused into its loads and stores: {', '.join(self.taken_in)}")
        if plan.rewrite:
            notes.append(f"rewrite: {plan.rewrite} ({plan.rewrite_reason})")
        if plan.dtype_reason:
            notes.append(f"from {' to '.join(plan.dtypes)}: {plan.dtype_reason}")
        if self.epilogue:
            where = f"not fused, as {plan.fusion_reason}" if plan.fusion_reason else "not fused"
            if plan.route == "native" and not plan.dtypes:
                where = "as each shard's plan has it"
            elif plan.takes_epilogue:
                where = "fused" if self.fused else "in another kernel, which was faster"
                where = where if self.engine else "in the call"
            notes.append(f"epilogue: {self.epilogue} ({where})")
        return notes + [f"not fused: {reason}" for reason in self.not_joined]

    def __str__(self) -> str:
        """The pass in full, with every engine that was timed."""
        plan, lines = self.on_cuda, []
        if self.engine is None:
            lines.append(f"route {self.route}: {self.reason}")
        else:
            lines.append(
                f"route {self.route}: {self.engine}{'' if self.candidates else ', not timed'}"
                f"{', from the tuning cache' if self.stored else ''}"
            )
        if not self.on_gpu and self.pass_ != "lax":
            lines.append(f"on CUDA, {plan.route}{plan.reason and ': '}{plan.reason}")
        if plan.dtypes:
            lines.append(f"workspace {format_bytes(plan.workspace_bytes)}: {plan.workspace_reason}")
            if not plan.rewrite:
                lines.append(f"no rewrite: {plan.rewrite_reason}")
        lines += self.notes()
        lines += [
            f"{time:10.1f} us  {format_bytes(workspace):>9}  {engine}"
            for engine, time, workspace in self.candidates
        ]
        return "\n       ".join((f"{self.pass_:5}  {self.dtype} {self.shapes}", *lines))


@dataclasses.dataclass(frozen=True)
class Neighbour:
    """Sums or pooling that the pass has found."""

    kind: str
    shapes: str
    taken: bool  # if not, XLA runs it as it was written
    how: str  # what runs in its place, or why nothing does
    name: str
    source: str
    bytes: int = 0  # of its equation's operands and results

    @property
    def is_ours(self) -> bool:
        return self.taken and self.how.startswith("in ")

    @property
    def reason(self) -> str:
        """Why XLA runs it, if that is a loss."""
        return self.how.partition(BY_XLA)[2] if self.taken else self.how

    @property
    def label(self) -> str:
        return self.name or self.source or "(no name)"

    def __str__(self) -> str:
        return f"{self.kind} of {self.shapes}: {'' if self.taken else 'left to XLA, as '}{self.how}"


def total_flops(passes: Iterable[Convolution]) -> int:
    return sum(entry.repeats * entry.flops for entry in passes)


def total_microseconds(passes: Iterable[Convolution]) -> float:
    """The total of the passes that have a time."""
    return sum(entry.repeats * (entry.microseconds or 0) for entry in passes)


def format_bytes(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
