"""The server and a client as Flower apps, which Flower starts in processes of their own.

network/deployment.py names them to Flower. Needs the extra `federated`; Paddle is imported only where a model runs.
"""

import os
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from paddle_trainers.config.federated import RunSettings
from paddle_trainers.console import printable
from paddle_trainers.errors import UserError
from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.messages import Message, Rejected
from paddle_trainers.federated.network.app_dir import AppDir, AppOutcome
from paddle_trainers.federated.network.transport import FlowerTransport, from_records, to_records
from paddle_trainers.federated.server.run import run_federation

server_app = ServerApp()
client_app = ClientApp()
_UNSPECIFIED_ERROR = "an error, shown on its machine"


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    app_dir = AppDir.inherited()
    app_dir.write_pid()
    federation = app_dir.enter_federation()
    transport = FlowerTransport(
        grid,
        list(federation.clients),
        app_dir.read_node_owners(),
        join_timeout=federation.run.join_timeout,
        round_timeout=federation.run.round_timeout,
    )
    with app_dir.open_console() as console, redirect_stdout(console), redirect_stderr(console):
        try:
            run_federation(federation, transport)
            outcome = AppOutcome()
        except UserError as error:
            outcome = AppOutcome(str(error))
        except Exception:
            traceback.print_exc()
            outcome = AppOutcome("The server failed; its traceback is above.")
    app_dir.write_outcome(outcome)


@client_app.query("describe")
@client_app.train("hand_over")
@client_app.train("prepare")
@client_app.train("fit")
@client_app.evaluate()
def handle(message: FlowerMessage, context: Context) -> FlowerMessage:
    reply = answer(AppDir.inherited(), message.content)
    return FlowerMessage(to_records(reply), reply_to=message)


def answer(app_dir: AppDir, content: RecordDict) -> Message:
    """An error's text may quote the client's rows or paths, so it is shown here and not sent."""
    federation = app_dir.enter_federation()
    with app_dir.open_console() as console, redirect_stderr(console):
        try:
            request = from_records(content)
            with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet):
                reply = Client(federation, str(federation.run.client)).handle(request)
        except UserError as error:
            print(f"error: {error}", file=console)
            return Message({"error": str(error) if isinstance(error, Rejected) else _UNSPECIFIED_ERROR})
        except Exception:
            traceback.print_exc()
            return Message({"error": _UNSPECIFIED_ERROR})
        print(_log_line(federation.run, request, reply), file=console)
    if request.values.get("closing"):
        app_dir.write_outcome(AppOutcome())
    return reply


def _log_line(run: RunSettings, request: Message, reply: Message) -> str:
    values = request.values
    line = f"{values['action']}, {reply.size:,} bytes to the server"
    if "round" in values:
        line = f"{run.stage_name(values['stage'])} round {values['round']}: {line}"
    return printable(line)
