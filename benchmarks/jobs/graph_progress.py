# tqdm's `process_map` finds shortest paths in a NetworkX graph of 20,000 edges
# peer: unmarked
# needs: networkx tqdm
# %% portable
import networkx as nx

GRAPH = nx.barabasi_albert_graph(int(5000 * SCALE), 4, seed=0)


def total_distance(source):
    return sum(nx.single_source_shortest_path_length(GRAPH, source).values())


# %%
import multiprocessing

from tqdm.contrib.concurrent import process_map

multiprocessing.set_start_method("fork", force=True)


def job():
    return process_map(total_distance, range(400), max_workers=2, chunksize=10, disable=True)
