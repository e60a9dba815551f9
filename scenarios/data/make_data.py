"""Writes station.csv and padded.npz beside this file. Both are synthetic."""

from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def station(random: np.random.Generator, hours: int = 240) -> str:
    """Ten days of hourly weather; the humidity sensor misses one reading."""
    day = np.sin(2 * np.pi * np.arange(hours) / 24)
    temperature = 12 + 6 * day + random.normal(0, 0.2, hours)
    pressure = 1013 + 9 * np.sin(np.arange(hours) / 17) + random.normal(0, 0.2, hours)
    humidity = [f"{value:.0f}" for value in 70 - 15 * day + random.normal(0, 1, hours)]
    humidity[150] = "NA"
    rows = [f"{t:.1f},{p:.1f},{h}" for t, p, h in zip(temperature, pressure, humidity, strict=True)]
    return "\n".join(["temperature,pressure,humidity", *rows, ""])


def padded(random: np.random.Generator, samples: int = 128, steps: int = 60) -> dict[str, np.ndarray]:
    """Five to ten values of ±1, then zeros. The class is whether the first value is positive."""
    x = random.choice([-1, 1], (samples, steps, 1)).astype(np.float32)
    x[np.arange(steps) >= random.integers(5, 11, (samples, 1))] = 0
    return {"x": x, "y": (x[:, 0, 0] > 0).astype(np.int64)}


if __name__ == "__main__":
    (HERE / "station.csv").write_text(station(np.random.default_rng(0)))
    np.savez_compressed(HERE / "padded.npz", **padded(np.random.default_rng(0)))
