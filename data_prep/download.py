"""The four public benchmarks, fetched from pinned commits of their publishers' repositories."""

import hashlib
import http.client
import urllib.request
from dataclasses import dataclass

from hclbr_common.errors import InputError, suggestion
from hclbr_common.progress import tracked
from hclbr_common.storage import Location, PathLike

GITHUB = "https://raw.githubusercontent.com"
# Several times the largest file, so that a wrong address cannot fill the memory.
MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Benchmark:
    # Repository, commit and folder.
    address: str
    git_blob_hashes: dict[str, str]


BENCHMARKS = {
    "Youshu": Benchmark(
        "mysbupt/CrossCBR/49717496a4be9cda72209645631634d58dd39d23/datasets/Youshu",
        {
            "Youshu_data_size.txt": "1a254b9daeed62522e25765aefd7c91d4de699dd",
            "bundle_item.txt": "7df062c633a2d37668bc1149872f8d459e2cff81",
            "user_bundle_test.txt": "2c48e10b27374f706ff8e5f47cde263b071bf4aa",
            "user_bundle_train.txt": "7c95d4900e958cb00f78cb9a5a2b47e0a416bd4d",
            "user_bundle_tune.txt": "9061d22e7bd1d6f5ddf5ce0676b70665bcb50be8",
            "user_item.txt": "5245e2aaa5c97748b7070dfd114a22b4013a3068",
        },
    ),
    "NetEase": Benchmark(
        "mysbupt/CrossCBR/49717496a4be9cda72209645631634d58dd39d23/datasets/NetEase",
        {
            "NetEase_data_size.txt": "dbd6f7b797d75984f6f232b27139801106cdc732",
            "bundle_item.txt": "db937f45b5d551e0de4dab6e7588d846606d2774",
            "user_bundle_test.txt": "124bef4c979c341a101ef1f3d7852f8ec83a5d08",
            "user_bundle_train.txt": "04a0582e693cbb4e65b0b88404cc6a60d1efd22e",
            "user_bundle_tune.txt": "9a6642817ade0df2cad7295e26409f63a3f0ac1c",
            "user_item.txt": "a6454d0411043af51fbfb9cbbd2942337aef0329",
        },
    ),
    "iFashion": Benchmark(
        "mysbupt/CrossCBR/49717496a4be9cda72209645631634d58dd39d23/datasets/iFashion",
        {
            "bundle_item.txt": "bcda0629f2dbf292c2fa95ddb98212e0c8500662",
            "iFashion_data_size.txt": "97af2f2aa8ddaafd1ea7394475fc6d69b80d1934",
            "user_bundle_test.txt": "bd8766d53bab41c4bd1d7dd01cb171929f7365e2",
            "user_bundle_train.txt": "757d207ee74786dfde34632e65751a85b5ddad82",
            "user_bundle_tune.txt": "81e810886496ac9ecfef6de4166ad2e57981c4d8",
            "user_item.txt": "421fe7d8692a2cc123f9c35fbd92834eed2c8944",
        },
    ),
    "Steam": Benchmark(
        "tzoof/BRUCE/2d704b7e3dc03adf24c7dc2b9ff728bee55239fe/Data/Steam",
        {
            "Steam_data_size.txt": "07919eafd2ac536d9452469fb27dd685e90864f2",
            "bundle_item.txt": "00b9e346a519ed9ec9f18e47401ab901adaaf8b7",
            "user_bundle_test.txt": "9cc3410132f3c5c2fcda8f9b040b646897b821c1",
            "user_bundle_train.txt": "ae3a179a00c59e7968bd1deb53f23170675a79dc",
            "user_bundle_tune.txt": "347abd57e40463d110766c49225770d300277d5d",
            "user_item.txt": "2c0707e3f9726b94df55307fde305d412617954a",
        },
    ),
}


def download(name: str, source: PathLike | None = None, mirror: str = GITHUB) -> Location:
    """Fetch a benchmark into a folder that `prepare` reads. Files that are already there stay."""
    spelling = {known.lower(): known for known in BENCHMARKS}.get(name.lower())
    if spelling is None:
        raise InputError(f"There is no benchmark named {name}. {suggestion(name, BENCHMARKS)}")
    benchmark, folder = BENCHMARKS[spelling], Location.of(source or spelling)
    files = benchmark.git_blob_hashes
    for file, expected in tracked(files.items(), spelling, len(files)):
        if (folder / file).exists():
            with (folder / file).open() as stream:
                if _git_blob_hash(stream.read(MOST_BYTES)) != expected:
                    raise InputError(f"{folder / file} differs from {spelling}'s. Choose a new folder.")
            continue
        url = f"{mirror.rstrip('/')}/{benchmark.address}/{file}"
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read(MOST_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"{url} cannot be fetched ({error}). Try again, or pass --mirror.") from error
        if _git_blob_hash(content) != expected:
            raise InputError(f"{url} does not have the pinned hash, so it was not saved. Try again.")
        with (folder / file).replace() as stream:
            stream.write(content)
    return folder


def _git_blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
