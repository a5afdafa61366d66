"""Every training setting, typed, validated and documented once."""

import math
import types
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Union, get_args, get_origin

from data_prep.options import check_options, make_plain, option, plain_value
from hclbr_common.errors import InputError, suggestion

Model = Literal["hclbr", "crosscbr", "lightgcn", "bpr", "cecf", "popularity"]
PRESETS: dict[str, dict[str, Any]] = {
    "crosscbr": {"ucl_directions": "item_to_bundle", "scl_weight": 0.0},
    "lightgcn": {"item_view": False, "normalize_layers": False, "augmentation": "none"},
    "bpr": {"item_view": False, "layers": 0, "augmentation": "none"},
}


def setting(default: Any, doc: str, least: float = 0, most: float = math.inf, *, may_change: bool = False) -> Any:
    """Declare a setting. One that `may_change` can differ when a run is resumed."""
    return field(default=default, metadata={"doc": doc, "range": (least, most), "may_change": may_change})


@dataclass(frozen=True)
class Config:
    """None stands for `auto`: the value is then worked out from the data and the machines."""

    model: Model = setting("hclbr", "The model. Only hclbr is reranked by default")
    plan: Literal["full", "sampled"] | None = setting(None, "Whole graphs, or shards and neighbour samples")
    tables: Literal["replicated", "sharded"] | None = setting(None, "On every worker, or split by row")
    workers: int | None = setting(None, "Training processes: one per GPU, or else one", 1, 4096, may_change=True)
    device: Literal["cpu", "cuda"] | None = setting(None, "cuda where there are GPUs", may_change=True)
    threads: int | None = setting(None, "Cores for each worker", 1, 1024, may_change=True)
    cuda_graphs: bool = setting(False, "Replay the full plan's step as a CUDA graph. Never yet run", may_change=True)
    seed: int = setting(0, "Decides the first tables, batches, negatives and dropout", 0, 2**31)

    epochs: int | None = setting(None, "The most passes over the training pairs", 1, may_change=True)
    max_steps: int | None = setting(None, "The most steps; no limit by default", 1, may_change=True)
    batch_size: int = setting(2048, "Pairs in a step, on each worker", 1, 32768)
    learning_rate: float | None = setting(None, "Adam's rate", 1e-12)
    weight_decay: float | None = setting(None, "λ2, as weight decay")
    precision: Literal["float32", "bfloat16"] | None = setting(
        None, "Of contrastive products and rows in transit: bfloat16 where the processor has it"
    )

    embedding_size: int = setting(64, "Columns in each table", 1, 1024)
    layers: int = setting(1, "K, the propagation layers", 0, 6)
    normalize_layers: bool = setting(True, "L2-normalise each propagated layer before the sum")
    item_view: bool = setting(True, "Use the item view, and with it the contrastive terms")
    augmentation: Literal["none", "edge", "message"] = setting("edge", "What is dropped in training")
    dropout: float = setting(0.4, "ρ, the rate of the augmentation", 0, 0.95)
    temperature: float = setting(0.25, "τ, in all contrastive terms", 0.02)
    ucl_weight: float | None = setting(None, "λ1 on each UCL term")
    ucl_directions: Literal["both", "item_to_bundle"] = setting("both", "Which view's nodes are anchors")
    scl_weight: float = setting(0.01, "λ1 on each SCL term")
    scl_negatives: int = setting(256, "Size of the batch's shared set of SCL negatives", 1, 32768)
    fanouts: tuple[int, ...] = setting(
        (10, 5), "Neighbours sampled for the batch's nodes, then at each further hop", 1, 2**31 - 1
    )

    validate_every: int | None = setting(None, "Steps between validations", 1)
    patience: int = setting(4, "Validations without a better NDCG@20 that make a plateau", 1)
    plateaus: int = setting(3, "The rate is cut at each plateau, and training stops at this one", 1)
    validation_users: int | None = setting(None, "The most users that validation ranks", 1)
    test_users: int | None = setting(None, "The most users that the test and baselines rank", 1)
    rerank: bool = setting(True, "Fit the reranker on validation pairs")
    refit: bool = setting(True, "Train briefly on every known pair before serving")
    init_from: str | None = setting(None, "A finished RUN whose tables start this one, matched by ID")

    cecf_theta: float = setting(0.7, "θ, the weight of CECF's in-clique probability", 0, 1)
    cecf_neighbours: int = setting(20, "Neighbours in the user's clique", 1, 1000)
    cecf_similarity: Literal["common", "agreement"] = setting(
        "common", "Count common purchases, or agreement on non-purchases too"
    )
    cecf_columns: tuple[str, ...] | None = setting(None, "Attribute columns that form cliques and groups")

    checkpoint_seconds: float = setting(300.0, "The longest time between checkpoints", may_change=True)
    max_failures: int = setting(3, "Restarts after a lost worker or node", may_change=True)
    wandb_mode: Literal["online", "offline", "disabled"] | None = setting(
        None, "online where credentials exist, or else offline", may_change=True
    )
    wandb_project: str | None = setting(None, "WANDB_PROJECT, or else hclbr", may_change=True)
    wandb_entity: str | None = setting(None, "The W&B team or user", may_change=True)
    wandb_group: str | None = setting(None, "The W&B group", may_change=True)
    wandb_tags: tuple[str, ...] = setting((), "W&B tags", may_change=True)
    wandb_artifact: bool = setting(False, "Upload bundle vectors and reranker weights", may_change=True)

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Config":
        """Settings from typed values or their text, over the chosen model's own defaults."""
        declared = {entry.name: entry for entry in fields(cls)}
        given = {}
        for key, value in values.items():
            if key not in declared:
                raise InputError(f"{key} is not a setting. {suggestion(str(key), declared)}")
            given[key] = _converted(key, plain_value(value), declared[key].type, *declared[key].metadata["range"])
        model = given.get("model", "hclbr")
        config = cls(**{"rerank": model == "hclbr"} | PRESETS.get(model, {}) | given)
        if config.plan == "full" and config.tables == "sharded":
            raise InputError("tables=sharded needs plan=sampled. Set that, or tables=replicated.")
        if not config.fanouts:
            raise InputError("fanouts is empty. Write it like fanouts=10,5.")
        return config

    def values(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    def fixed_values(self) -> dict[str, Any]:
        """The settings that a resumed run must repeat."""
        declared = self.__dataclass_fields__
        return {key: value for key, value in self.values().items() if not declared[key].metadata["may_change"]}

    @property
    def has_embeddings(self) -> bool:
        return self.model not in ("cecf", "popularity")


def _converted(key: str, value: Any, kind: Any, least: float, most: float) -> Any:
    if get_origin(kind) in (Union, types.UnionType):
        if value is None or value in ("auto", "null", ""):
            return None
        kind = get_args(kind)[0]
    if get_origin(kind) is tuple:
        listed = isinstance(value, list | tuple)
        parts = value if listed else [part.strip() for part in str(value).strip("[]()").split(",") if part]
        return tuple(_converted(key, part, get_args(kind)[0], least, most) for part in parts)
    text = str(value)
    if kind is str:
        return text
    if kind is bool or get_origin(kind) is Literal:
        words = {word: word for word in get_args(kind)} or {"true": True, "false": False}
        word = {"1": "true", "yes": "true", "0": "false", "no": "false", "gpu": "cuda"}.get(text.lower())
        if (word := word or text.lower()) not in words:
            raise InputError(f"{key}={text} is not allowed. {suggestion(text, words)}")
        return words[word]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and least <= number <= most and (kind is float or number.is_integer())):
        bounds = f"from {least:g} to {most:g}" if math.isfinite(most) else f"of at least {least:g}"
        raise InputError(f"{key}={text} is not allowed. Give a {'whole ' * (kind is int)}number {bounds}.")
    return kind(number)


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

    k: int = option(20, "recommendations for each user", type=int)
    beta: float = option(0.0, "from 0, best service, to 1, maximal profit", type=float)
    budget: float | None = option(None, "the most that one user's recommendations may cost together", type=float)
    min_probability: float = option(0.0, "the satisfaction floor: offer nothing less likely than this", type=float)
    allow_repeats: bool = option(False, "also recommend what the user already has")
    # Each is IDs in any collection or frame, or the `Path` of a file, or several.
    allow: Any = option(None, "recommend only the IDs in this file", metavar="FILE", action="append")
    exclude: Any = option(None, "never recommend the IDs in this file", metavar="FILE", action="append")
    at: str | None = option(None, "when bundles must be available; now by default", metavar="DATE")
    ignore_availability: bool = option(False, "disregard available_from and available_to")
    explain: bool = option(False, "add titles, what each signal added, and the history behind it")
    products: str = option("bundle", "what to recommend; items are ranked by CECF", choices=("bundle", "item"))
    search: str = option("auto", "how to search the bundle vectors", choices=("auto", "exact", "index"))
    device: str = option("cpu", "where an exact search runs", choices=("cpu", "cuda"))
    allow_unknown: bool = option(False, "serve an audience that is mostly unknown IDs")

    def __post_init__(self) -> None:
        make_plain(self)
        rules = {
            f"--k must be from 1 to {MOST_K}": 1 <= self.k <= MOST_K,
            "--beta and --min-probability must be from 0 to 1": 0 <= self.beta <= 1 and 0 <= self.min_probability <= 1,
            "--budget must be a number, and not negative": self.budget is None or 0 <= self.budget < math.inf,
            "--beta, --budget, --min-probability and --explain are for bundles": (
                self.products == "bundle" or not (self.has_strategy or self.explain)
            ),
        }
        check_options(self, rules)

    @property
    def has_strategy(self) -> bool:
        return bool(self.beta or self.min_probability or self.budget is not None)
