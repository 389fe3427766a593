"""Made-up secrets, and a search for them in files."""

from tests.runs import free_port

MARK = "hunter2"
WANDB_KEY = f"{MARK}-wandb".ljust(40, "0")


def proxy():
    """Nothing listens there."""
    return f"http://me:{MARK}@127.0.0.1:{free_port()}"


def secret_variables():
    names = ("HF_TOKEN", "WANDB_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "HTTPS_PROXY"), proxy())
    return {name: f"{MARK}-{name.lower()}" for name in names} | proxies


def plant_variables(monkeypatch):
    for name, value in secret_variables().items():
        monkeypatch.setenv(name, value)


def files_with_secrets(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path.relative_to(folder)) for path in files if MARK.encode() in path.read_bytes()]
