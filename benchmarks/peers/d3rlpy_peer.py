"""Train one of d3rlpy's algorithms on its own file or a Minari folder, selected and tested on our episodes.

python benchmarks/peers/d3rlpy_peer.py FILE ENV_ID ALGORITHM UPDATES [SEED]
"""

import json
import sys
import time
from pathlib import Path

import d3rlpy
import gymnasium
import h5py
import numpy as np

VAL_SEEDS, TEST_SEEDS = range(1_000_000, 1_000_020), range(2_000_000, 2_000_100)


def mean_return(algorithm, env_id, seeds):
    envs = [gymnasium.make(env_id) for _ in seeds]
    live, total = {env: env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)}, 0.0
    while live:
        for env, action in zip(list(live), algorithm.predict(np.stack(list(live.values()))), strict=True):
            live[env], reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                del live[env]
    return total / len(seeds)


def read_episodes(path):
    if Path(path).is_file():
        with open(path, "rb") as stream:
            return d3rlpy.dataset.load_v1(stream)
    episodes = []
    with h5py.File(next(Path(path).rglob("main_data.hdf5"))) as file:
        for episode in file.values():
            parts = episode["observations"][:-1], episode["actions"][:], episode["rewards"][:][:, None]
            ended = bool(episode["terminations"][-1])
            episodes.append(d3rlpy.dataset.Episode(*(part.astype(np.float32) for part in parts), terminated=ended))
    return episodes


def main(file, env_id, name, updates, seed=42):
    start = time.perf_counter()
    d3rlpy.seed(seed)
    data = d3rlpy.dataset.ReplayBuffer(d3rlpy.dataset.InfiniteBuffer(), episodes=read_episodes(file))
    scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    if data.dataset_info.action_space.name == "CONTINUOUS":
        scalers["action_scaler"] = d3rlpy.preprocessing.MinMaxActionScaler()
    algorithm, scores = getattr(d3rlpy.algos, f"{name}Config")(**scalers).create(), []
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    for _ in algorithm.fitter(data, n_steps=updates, n_steps_per_epoch=updates // 10, **quiet):
        scores.append(mean_return(algorithm, env_id, VAL_SEEDS))
        if scores[-1] == max(scores):
            best = {key: value.clone() for key, value in weights(algorithm).items()}
    for key, value in weights(algorithm).items():
        value.copy_(best[key])
    result = {"val": max(scores), "test": mean_return(algorithm, env_id, TEST_SEEDS), "curve": scores}
    print("\n" + json.dumps(result | {"seconds": time.perf_counter() - start}))


def weights(algorithm):
    modules = {name: part for name, part in vars(algorithm.impl.modules).items() if hasattr(part, "parameters")}
    return {(name, key): value for name, part in modules.items() for key, value in part.state_dict().items()}


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
