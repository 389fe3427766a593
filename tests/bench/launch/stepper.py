"""A job that computes for a set time a step, and notes in steps.txt when it ends each.

`stepper.py NAME SECONDS [WAY ...]`. Like PaddleNLP's trainers, it counts its printing towards the next step.
"""

import fcntl
import os
import subprocess
import sys
import time

name, seconds, *ways = sys.argv[1:]
STEPS = 10


def compute(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


if "launcher" in ways:  # As Paddle's does: a session and a file for the rank, whose lines come late.
    os.makedirs(os.environ["PADDLE_LOG_DIR"])
    with open(os.path.join(os.environ["PADDLE_LOG_DIR"], "workerlog.0"), "a+") as log:
        rank = [sys.executable, "-S", __file__, name, seconds]
        subprocess.run(rank, stdout=log, start_new_session=True, check=True)
        log.seek(0)
        print(log.read())
    sys.exit()
if "lock" in ways:
    fcntl.flock(os.open("lock", os.O_CREAT), fcntl.LOCK_EX | (0 if "waits" in ways else fcntl.LOCK_NB))
if "daemon" in ways:
    subprocess.run("setsid sleep 600 & echo $! >> pids", shell=True, check=True)
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)

time.sleep(0.1)  # loading
start = time.monotonic()
for step in range(1, STEPS + 1):
    time.sleep(0.04) if "slow-reader" in ways else compute(0.004)
    reader = time.monotonic() - start
    compute(float(seconds))
    with open("steps.txt", "a") as steps:
        steps.write(name)
    cost = 5.0 if "made-up" in ways else time.monotonic() - start
    start = time.monotonic()
    if "stock" in ways:
        rates = f"interval_samples_per_second: {8 / cost:.4f}, interval_steps_per_second: {1 / cost:.4f}"
        print(f"loss: 2.0, global_step: {step}, interval_runtime: {cost:.4f}, {rates}")
    else:
        costs = f"avg_reader_cost: {reader:.5f} sec, avg_batch_cost: {cost:.5f} sec"
        print(f"global step {step} / {STEPS}, loss: 2.0, {costs}, avg_samples: 8, ips: {8 / cost:.5f} sample/sec")
