"""The parts of the screen. Each draws rows of spans from the scene."""
