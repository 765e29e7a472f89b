"""Times the engines of the tests, which take turns on a card that does nothing else."""

import statistics

RUNS = 15
TIMINGS = {
    "decode, 1 x 16,384": ("decode", 1, 16384),
    "decode, 16 x 4,096": ("decode", 16, 4096),
    "prompt of 16,384": ("first_token", 16384),
}


def print_times(name, engines):
    """`engines` are the stock one and then libattn's, by name.

    So few layers may wait for the host, and so the time of the kernels is given too.
    """
    for title, (method, *args) in TIMINGS.items():
        speeds = take_turns(engines, method, args)
        for backend, runs in speeds.items():
            print(f"{name}: {title}: {backend} tokens/s {summary(runs, 0)}")
        # The two runs of a turn are next to each other, so a drift of the host cancels.
        gains = [ours / theirs for theirs, ours in zip(*speeds.values(), strict=True)]
        print(f"{name}: {title}: speed-up {summary(gains, 3)}")
    # Last, since launches stay slower once the profiler has run.
    for title, (method, *args) in TIMINGS.items():
        for backend, engine in engines.items():
            print_kernels(f"{name}: {title}: {backend}", engine.call("profile", method, 0, *args))


def take_turns(engines, method, args):
    """Each engine's speed in each turn. They alternate in going first."""
    for engine in engines.values():  # This compiles what the runs need.
        engine.call(method, RUNS + 1, *args)
    speeds = {backend: [] for backend in engines}
    for turn in range(1, RUNS + 1):
        for backend in list(engines)[:: 1 if turn % 2 else -1]:
            speeds[backend].append(engines[backend].call(method, turn, *args))
    return speeds


def summary(values, digits):
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    spread = (max(values) - min(values)) / median
    each = " ".join(f"{value:.{digits}f}" for value in values)
    quartiles = f"{low:.{digits}f} to {high:.{digits}f}"
    return f"{median:.{digits}f}, quartiles {quartiles}, spread {spread:.1%}, of {each}"


def print_kernels(title, kernels):
    busy = sum(kernel["added"] for kernel in kernels.values()) / 1e3
    print(f"{title} kernels {busy:.2f} ms")
    for label, kernel in sorted(kernels.items(), key=lambda item: -item[1]["added"])[:12]:
        mean = kernel["added"] / kernel["calls"]
        print(f"{kernel['calls']:9.0f} x {mean:8.2f} us  {label[:90]}")
