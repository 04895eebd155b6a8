"""Sources of every kind and shape, with texts in place of pictures. It imports nothing of ours, so that a release's
code can read the same files.
"""

import itertools

from tests.support import files

# `uncounted` and `listed` are remote tars: with no counts, and with OpenCLIP's `sizes.json`.
KINDS = ["tar", "tgz", "uncounted", "listed", "parquet", "arrow", "jsonl"]


def texts(count, prefix="k"):
    return [(f"{prefix}{index:04d}", {"txt": b"x" * (1 + index * 7 % 11)}) for index in range(count)]


def write_shards(folder, url, kind, sizes, prefix="k"):
    """The paths of one file for each size. `url` is where a server gives out `folder`."""
    samples, paths, is_remote = iter(texts(sum(sizes), prefix)), [], kind in ("uncounted", "listed")
    for index, size in enumerate(sizes):
        path, part = folder / prefix / f"{index}.{'tar' if is_remote else kind}", list(itertools.islice(samples, size))
        if kind == "jsonl":
            rows = [{"id": key, "image": f"./{key}.jpg", "caption": members["txt"].decode()} for key, members in part]
            files.write_jsonl(path, rows)
        else:
            {"parquet": files.write_parquet, "arrow": files.write_arrow}.get(kind, files.write_tar)(path, part)
        paths.append(f"{url}/{prefix}/{path.name}" if is_remote else str(path))
    if kind == "listed":
        files.write_jsonl(folder / prefix / "sizes.json", [{f"{index}.tar": size for index, size in enumerate(sizes)}])
    return paths
