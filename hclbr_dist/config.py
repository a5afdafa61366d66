"""Every training setting, typed, validated and documented once."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from hclbr_common.errors import InputError, suggestion
from hclbr_common.options import option, validate
from hclbr_common.watchdog import STALL_SECONDS

_PUBLISHED = {"hard_negatives": 1, "item_view_from": "items"}
_BASELINE = _PUBLISHED | {"class": "hclbr.Hclbr", "features": "off"}
# Each model's class in models/, and the settings whose defaults it changes.
MODELS: dict[str, dict[str, Any]] = {
    "hclbr": {"class": "hclbr.Hclbr", "rerank": True},
    "multicbr": _PUBLISHED
    | {"class": "multicbr.MultiCbr", "layers": 2, "ucl_weight": 0.05, "view_weights": (0.5, 0.2, 0.6)},
    "crosscbr": _BASELINE | {"ucl_directions": "item_to_bundle", "scl_weight": 0.0},
    "lightgcn": _BASELINE | {"item_view": False, "normalize_layers": False, "augmentation": "none"},
    "bpr": _BASELINE | {"item_view": False, "layers": 0, "augmentation": "none"},
    "cecf": {},
    "popularity": {},
}


@dataclass(frozen=True)
class Config:
    """None stands for `auto`, which follows the data and the machines. What `may_change` can differ on resuming."""

    model: str = option("hclbr", "The model. Only hclbr is reranked by default", among=tuple(MODELS))
    plan: Literal["full", "sampled"] | None = option(None, "Whole graphs, or shards and neighbour samples")
    tables: Literal["replicated", "sharded"] | None = option(None, "On every worker, or split by row")
    workers: int | None = option(None, "Training processes: one per GPU, or else one", 1, 4096, may_change=True)
    device: Literal["cpu", "cuda"] | None = option(None, "cuda where there are GPUs", may_change=True)
    threads: int | None = option(None, "Cores for each worker", 1, 1024, may_change=True)
    planners: int | None = option(
        None, "Samplers that work ahead for each worker, as its cores allow", 1, 64, may_change=True
    )
    cuda_graphs: bool = option(False, "Replay the full plan's step as a CUDA graph. Never yet run", may_change=True)
    seed: int = option(0, "Decides the first tables, batches, negatives and dropout", 0, 2**31)

    epochs: int | None = option(None, "The most passes over the training pairs", 1, may_change=True)
    max_steps: int | None = option(None, "The most steps; no limit by default", 1, may_change=True)
    batch_size: int = option(2048, "Pairs in a step, on each worker", 1, 131072)
    learning_rate: float | None = option(None, "Adam's rate", 1e-12)
    weight_decay: float | None = option(None, "λ2, as weight decay")
    precision: Literal["float32", "bfloat16"] | None = option(
        None, "Of contrastive products and rows in transit: bfloat16 where the processor has it"
    )

    embedding_size: int = option(64, "Columns in each table", 1, 1024)
    layers: int = option(1, "K, the propagation layers", 0, 6)
    normalize_layers: bool = option(True, "L2-normalise each propagated layer before the sum")
    item_view: bool = option(True, "Use the item view, and with it the contrastive terms")
    item_view_from: Literal["items", "bundles"] | None = option(
        None, "A user's side of the item view: their items, or where there are none, their bundles' items"
    )
    view_weights: tuple[float, ...] | None = option(None, "A factor for each of the model's views")
    features: Literal["auto", "off"] = option("auto", "Add each node's encoded attributes to its row")
    augmentation: Literal["none", "edge", "message"] = option("edge", "What is dropped in training")
    dropout: float = option(0.4, "ρ, the rate of the augmentation", 0, 0.95)
    temperature: float = option(0.25, "τ, in all contrastive terms", 0.02)
    hard_negatives: int | None = option(None, "BPR takes the highest-scoring of this many negatives", 1, 256)
    ucl_weight: float | None = option(None, "λ1 on each UCL term")
    ucl_directions: Literal["both", "item_to_bundle"] = option("both", "Which view's nodes are anchors")
    scl_weight: float = option(0.01, "λ1 on each SCL term")
    scl_negatives: int = option(256, "Size of the batch's shared set of SCL negatives", 1, 32768)
    fanouts: tuple[int, ...] = option(
        (10, 5), "Neighbours sampled for the batch's nodes, then at each further hop", 1, 2**31 - 1
    )

    validate_every: int | None = option(None, "Steps between validations", 1)
    patience: int = option(4, "Validations without a better NDCG@20 that make a plateau", 1)
    plateaus: int = option(3, "The rate is cut at each plateau, and training stops at this one", 1)
    validation_users: int | None = option(None, "The most users that validation ranks", 1)
    test_users: int | None = option(None, "The most users that the test and baselines rank", 1)
    rerank: bool = option(True, "Fit the reranker on validation pairs")
    refit: bool = option(True, "Train briefly on the newer pairs before a backtest, and before serving")
    init_from: str | None = option(None, "A finished RUN whose tables start this one, matched by ID")

    cecf_theta: float = option(0.7, "θ, the weight of CECF's in-clique probability", 0, 1)
    cecf_neighbours: int = option(20, "Neighbours in the user's clique", 1, 1000)
    cecf_similarity: Literal["common", "agreement"] = option(
        "common", "Count common purchases, or agreement on non-purchases too"
    )
    cecf_columns: tuple[str, ...] | None = option(None, "Attribute columns that form cliques and groups")

    checkpoint_seconds: float = option(300.0, "The longest time between checkpoints", may_change=True)
    max_failures: int = option(3, "Restarts after a lost worker or node", may_change=True)
    wait_seconds: float = option(1800.0, "The longest wait for a cluster's nodes", 1, may_change=True)
    stall_seconds: float = option(
        STALL_SECONDS, "Workers on Ray restart once none has worked for this long", 1, may_change=True
    )
    wandb_mode: Literal["online", "offline", "disabled"] | None = option(
        None, "online where credentials exist, or else offline", may_change=True
    )
    wandb_project: str | None = option(None, "WANDB_PROJECT, or else hclbr", may_change=True)
    wandb_entity: str | None = option(None, "The W&B team or user", may_change=True)
    wandb_group: str | None = option(None, "The W&B group", may_change=True)
    wandb_tags: tuple[str, ...] = option((), "W&B tags", may_change=True)
    wandb_artifact: bool = option(False, "Upload bundle vectors and reranker weights", may_change=True)

    def __post_init__(self) -> None:
        validate(self)
        if self.plan == "full" and self.tables == "sharded":
            raise InputError("tables=sharded needs plan=sampled. Set that, or tables=replicated.")
        if not self.fanouts:
            raise InputError("fanouts is empty. Write it like fanouts=10,5.")

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Config":
        """Settings from typed values or their text, over the chosen model's own defaults."""
        defaults, given = {entry.name: entry.default for entry in fields(cls)}, {}
        for key, value in values.items():
            if key not in defaults:
                raise InputError(f"{key} is not a setting. {suggestion(str(key), defaults)}")
            if value is not None and not (defaults[key] is None and str(value) in ("auto", "null", "")):
                given[key] = value
        preset: dict[str, Any] = {"rerank": False} | MODELS[cls(given.get("model", "hclbr")).model]
        return cls(**{key: value for key, value in (preset | given).items() if key != "class"})

    def values(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    def fixed_values(self) -> dict[str, Any]:
        """The settings that a resumed run must repeat."""
        declared = self.__dataclass_fields__
        return {key: value for key, value in self.values().items() if "may_change" not in declared[key].metadata}

    @property
    def has_embeddings(self) -> bool:
        return "class" in MODELS[self.model]


def read_yaml(file: str) -> dict[str, Any]:
    import yaml

    from hclbr_common.storage import Location

    try:
        with Location.of(file).open() as stream:
            values = yaml.safe_load(stream.read()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{file} cannot be read as YAML ({' '.join(str(error).split())}). Check it.") from error
    if not isinstance(values, dict):
        raise InputError(f"{file} does not hold settings. Write one `key: value` on each line.")
    return values


def read_settings(files: Iterable[str], assignments: Iterable[str]) -> dict[str, Any]:
    """YAML files' settings, each overriding the last, and then KEY=VALUE arguments."""
    values = {key: value for file in files for key, value in read_yaml(file).items()}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"{assignment} is not a setting. Write it as KEY=VALUE.")
        values[key] = value
    return values


MOST_K = 1000


@dataclass(frozen=True)
class RecommendOptions:
    """Every option of `recommend`. The command line is built from these fields."""

    k: int = option(20, "recommendations for each user", 1, MOST_K)
    beta: float = option(0.0, "from 0, best service, to 1, maximal profit", 0, 1)
    budget: float | None = option(None, "the most that one user's recommendations may cost together")
    min_probability: float = option(0.0, "the satisfaction floor: offer nothing less likely than this", 0, 1)
    allow_repeats: bool = option(False, "also recommend what the user already has")
    # Each is IDs in any collection or frame, or the `Path` of a file, or several.
    allow: Any = option(None, "recommend only the IDs in this file", metavar="FILE", repeats=True)
    exclude: Any = option(None, "never recommend the IDs in this file", metavar="FILE", repeats=True)
    at: str | None = option(None, "when bundles must be available; now by default", metavar="DATE")
    ignore_availability: bool = option(False, "disregard available_from and available_to")
    explain: bool = option(False, "add titles, what each signal added, and the history behind it")
    products: Literal["bundle", "item"] = option("bundle", "what to recommend; items are ranked by CECF")
    search: Literal["auto", "exact", "index"] = option("auto", "how to search the bundle vectors")
    device: Literal["cpu", "cuda"] = option("cpu", "where an exact search runs")
    allow_unknown: bool = option(False, "serve an audience that is mostly unknown IDs")

    def __post_init__(self) -> None:
        validate(self)
        if self.products == "item" and (self.has_strategy or self.explain):
            raise InputError("--beta, --budget, --min-probability and --explain are for bundles.")

    @property
    def has_strategy(self) -> bool:
        return bool(self.beta or self.min_probability or self.budget is not None)
