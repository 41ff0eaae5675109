# 50,000 dataclass instances to a forked pool, and back
# peer: unmarked
# %% portable
from dataclasses import dataclass


@dataclass
class Particle:
    x: float
    speed: float


def advance(particle):
    return Particle(particle.x + particle.speed, particle.speed)


# %%
import multiprocessing


def prepare():
    global particles
    particles = [Particle(n * 0.5, 1.0) for n in range(int(50_000 * SCALE))]


def job():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return sum(particle.x for particle in pool.map(advance, particles))
