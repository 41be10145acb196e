"""The key of a classifier and the `run` id of its rows. Both can be computed for other thresholds without the model."""

from dataclasses import asdict, dataclass, replace
from typing import Self

from dop_rt.config.options import OutputConfig
from dop_rt.config.thresholds import MinScore
from dop_rt.utils.cache import compute_cache_key

LABEL_THRESHOLDS_SEPARATOR = "t"  # not a hexadecimal digit


@dataclass(frozen=True)
class KeyParts:
    """JSON-serializable values, and one `OutputConfig`. The parts and their order determine every stored `run` id."""

    parts: tuple[object, ...]

    @property
    def output(self) -> OutputConfig:
        return next(part for part in self.parts if isinstance(part, OutputConfig))

    def replace_thresholds(self, min_score: MinScore, min_cosine: float) -> Self:
        output = replace(self.output, min_score=min_score, min_cosine=min_cosine)
        return replace(self, parts=tuple(output if isinstance(part, OutputConfig) else part for part in self.parts))

    def compute_key(self) -> str:
        return compute_cache_key(*(asdict(part) if isinstance(part, OutputConfig) else part for part in self.parts))

    def compute_base_run_id(self) -> str:
        """Return the `run` id without adaptation. The prefix makes a spreadsheet read it as text.

        Per-label thresholds are hashed into a suffix, so that the rest can be recognized if they are unknown.
        """
        thresholds = self.output.thresholds
        run_id = "r" + self.replace_thresholds(thresholds.default_min_score, thresholds.min_cosine).compute_key()[:11]
        if thresholds.label_min_scores:
            run_id += LABEL_THRESHOLDS_SEPARATOR + compute_cache_key(thresholds.label_min_scores)[:8]
        return run_id
