"""`python -m paddle.distributed.launch`, for which the home folder need not be writable."""

from paddle_trainers.home import writable_home

if __name__ == "__main__":
    with writable_home():
        from paddle.distributed.launch.main import launch
    launch()
