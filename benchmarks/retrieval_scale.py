"""Time adding to and searching a large index of random shapes.

    python benchmarks/retrieval_scale.py build DIRECTORY 1000000
    python benchmarks/retrieval_scale.py query DIRECTORY

`build` also finds each query's true neighbours, by brute force. `query` runs in a process of its
own, so that the opening time and the memory are a reader's.
"""

import json
import resource
import sys
from pathlib import Path
from time import perf_counter

import faiss
import numpy as np
from retrieval_shapes import generate_shapes

from keras_ese.shapes.geometry import Polygons
from retrieval import Filter, ShapeIndex

SHAPES_PER_SOURCE = 10_000
# None of these is in the index.
QUERIES = generate_shapes(500, np.random.default_rng(1))


def build_index(directory: Path, count: int) -> dict[str, float]:
    rng, seconds = np.random.default_rng(2), 0.0
    exact_neighbors = faiss.ResultHeap(len(QUERIES), 10)
    index = ShapeIndex(directory / "shapes.index")
    polygons = Polygons.from_arrays(QUERIES)
    queries = index.descriptor.compute_vectors(polygons, polygons.compute_areas()).astype(
        np.float32
    )
    for source_index in range(count // SHAPES_PER_SOURCE):
        shapes, scores = generate_shapes(SHAPES_PER_SOURCE, rng), rng.random(SHAPES_PER_SOURCE)
        start_time = perf_counter()
        index.add(
            shapes, f"source {source_index}", labels=f"class {source_index % 20}", scores=scores
        )
        seconds += perf_counter() - start_time
        ids, vectors = index.vectors(Filter(source=f"source {source_index}"))
        distances, rows = faiss.knn(queries, vectors, 10)
        exact_neighbors.add_result(distances, ids[rows])
    start_time = perf_counter()
    index.close()
    seconds += perf_counter() - start_time
    exact_neighbors.finalize()
    np.save(directory / "exact_neighbors.npy", exact_neighbors.I)
    size = sum(file.stat().st_size for file in index.path.iterdir())
    return {"added_per_second": count / seconds, "disk_bytes_per_shape": size / count}


def query_index(directory: Path) -> dict[str, float]:
    start_time = perf_counter()
    index = ShapeIndex(directory / "shapes.index", create=False)
    index.search(QUERIES[0])
    metrics = {"shapes": len(index), "open_and_first_query_s": perf_counter() - start_time}
    for name, count, options in (
        ("plain", len(QUERIES), {}),
        ("reranked", 100, {"rerank": True}),
        ("one_class_in_20", 100, {"where": Filter(label="class 7")}),
    ):
        times, match_ids = [], []
        for polygon in QUERIES[:count]:
            start_time = perf_counter()
            match_ids.append([match.id for match in index.search(polygon, 10, **options)])
            times.append(1000 * (perf_counter() - start_time))
        metrics[f"{name}_median_ms"] = float(np.median(times))
        metrics[f"{name}_slowest_ms"] = max(times)
        if not options:
            hits = (
                np.array(match_ids)[:, :, None]
                == np.load(directory / "exact_neighbors.npy")[:, None]
            )
            metrics["recall_at_10"] = hits.any(axis=1).mean()
    return metrics | {"peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


if __name__ == "__main__":
    directory = Path(sys.argv[2])
    metrics = (
        build_index(directory, int(sys.argv[3]))
        if sys.argv[1] == "build"
        else query_index(directory)
    )
    print(json.dumps({name: round(value, 3) for name, value in metrics.items()}, indent=2))
