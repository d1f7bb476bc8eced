"""Drives the kernel `tycho` with Jupyter's own client. kernel_spec.lua installs it and runs this."""

import base64
import json
import os
import pathlib
import struct
import subprocess
import tempfile
import time
import unittest
from xml.etree import ElementTree

import nbclient
import nbformat
import zmq
from jupyter_client import KernelManager
from jupyter_client.session import Session

ROOT = pathlib.Path(__file__).resolve().parents[2]
PATIENCE = 60


def of_kind(messages, kind):
    return [message["content"] for message in messages if message["msg_type"] == kind]


def printed(messages, name="stdout"):
    return "".join(part["text"] for part in of_kind(messages, "stream") if part["name"] == name)


def png_size(encoded):
    return struct.unpack(">II", base64.b64decode(encoded, validate=True)[16:24])


class Kernel:
    def __init__(self, **options):
        self.folder = tempfile.TemporaryDirectory()
        self.log = pathlib.Path(self.folder.name, "log")
        ip = f"{self.folder.name}/socket" if options.get("transport") == "ipc" else "127.0.0.1"
        self.manager = KernelManager(kernel_name="tycho", ip=ip, **options)
        with self.log.open("w") as log:
            self.manager.start_kernel(cwd=self.folder.name, stderr=log)
        self.process = self.manager.provisioner.process
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()
        self.folder.cleanup()

    def published(self, request, until=lambda content: content.get("execution_state") == "idle"):
        messages = []
        while not (messages and until(messages[-1]["content"])):
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == request:
                messages.append(message)
        return messages

    def reply(self, request):
        while (message := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        return message["content"]

    def run(self, code, **options):
        request = self.client.execute(code, **options)
        return self.reply(request), self.published(request)

    def result(self, code):
        reply, messages = self.run(code)
        assert reply["status"] == "ok", reply
        (result,) = of_kind(messages, "execute_result")
        return result["data"]

    def value(self, code):
        return self.result(code)["text/plain"]

    def control(self, kind, **content):
        self.client.control_channel.send(self.client.session.msg(kind, content))
        return self.client.get_control_msg(timeout=PATIENCE)["content"]


class Cells(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.kernel = Kernel()
        cls.addClassCleanup(cls.kernel.close)

    def test_results_and_variables(self):
        reply, messages = self.kernel.run("local x = ty.ones(2, 3)\nprint(x.shape)\nx:sum():item()")
        kinds = [message["msg_type"] for message in messages]
        self.assertEqual(["status", "execute_input", "stream", "execute_result", "status"], kinds)
        self.assertEqual(("{ 2, 3 }\n", []), (printed(messages), reply["payload"]))
        self.assertEqual("12", self.kernel.value("_ + x:numel()"))
        self.assertEqual([], of_kind(self.kernel.run("x:numel();")[1], "execute_result"))
        quiet, messages = self.kernel.run("x", silent=True, user_expressions={"n": "#x", "bad": "x.y.z"})
        self.assertEqual((reply["execution_count"] + 2, 2), (quiet["execution_count"], len(messages)))
        self.assertEqual("2", quiet["user_expressions"]["n"]["data"]["text/plain"])
        self.assertEqual("error", quiet["user_expressions"]["bad"]["status"])

    def test_all_output_arrives_as_text(self):
        _, messages = self.kernel.run(r"""
            io.write(("é€"):rep(1e5), "\0\255")
            io.stderr:write("warned")
            os.execute("echo child")
            io.write("\226\130")""")
        self.assertEqual("é€" * 100000 + "\0\ufffdchild\n\ufffd\ufffd", printed(messages))
        self.assertEqual("warned", printed(messages, "stderr"))

    def test_errors_have_frames_and_cancel_waiting_cells(self):
        defined, _ = self.kernel.run("local function bad(x)\n  local y = x + ty.ones(5)\n  return y\nend")
        failing = self.kernel.client.execute(
            "local kept = 7\nio.read()\nty.no_grad(bad, ty.ones(2))", allow_stdin=True
        )
        self.kernel.client.get_stdin_msg(timeout=PATIENCE)
        waiting = self.kernel.client.execute("kept = 8")
        time.sleep(0.5)  # the two channels have no order between them
        self.kernel.client.input("")
        reply = self.kernel.reply(failing)
        self.assertEqual("aborted", self.kernel.reply(waiting)["status"])
        self.assertIn("cannot broadcast", reply["evalue"])
        self.assertEqual(reply["traceback"], of_kind(self.kernel.published(failing), "error")[0]["traceback"])
        count, trace = defined["execution_count"], "\n".join(reply["traceback"])
        self.assertRegex(
            trace, rf"at cell {count}:2.*\n +local y = x .*\n +at cell {count + 1}:3\n +ty.no_grad"
        )
        self.assertEqual("SyntaxError", self.kernel.run("kept = 9\nif")[0]["ename"])
        self.assertEqual("7", self.kernel.value("kept"))

    def test_interrupts_keep_variables(self):
        for work, interrupt in [
            ("", self.kernel.manager.interrupt_kernel),
            ("ty.ones(9):sum()", lambda: self.kernel.control("interrupt_request")),
            ("display(1, { display_id = 'n' })", self.kernel.manager.interrupt_kernel),
            ("io.read()", self.kernel.manager.interrupt_kernel),
        ]:
            request = self.kernel.client.execute(f"local n = {len(work)}\nprint(n)\nwhile true do {work} end")
            self.kernel.published(request, until=lambda content: "text" in content)
            self.assertEqual("ok", self.kernel.control("kernel_info_request")["status"])
            interrupt()
            self.assertEqual("Interrupted", self.kernel.reply(request)["ename"])
            self.assertEqual(str(len(work)), self.kernel.value("n"))
        self.kernel.client.get_stdin_msg(timeout=PATIENCE)
        self.kernel.manager.interrupt_kernel()
        self.assertEqual("1", self.kernel.value("os.execute('sleep 0') and 1"))

    def test_input(self):
        request = self.kernel.client.execute("io.read('*l', '*n')", allow_stdin=True)
        for line in ["héllo", "2.50"]:
            self.kernel.client.get_stdin_msg(timeout=PATIENCE)
            self.kernel.client.input(line)
        (result,) = of_kind(self.kernel.published(request), "execute_result")
        self.assertEqual("héllo\t2.5", result["data"]["text/plain"])
        self.assertIn("cannot ask", self.kernel.run("io.read()", allow_stdin=False)[0]["evalue"])

    def test_pictures(self):
        forms = self.kernel.result("local f = ty.plot.line({ 1, 3, 2 }, { title = 'a < b' })\nf")
        self.assertIn("a < b", ElementTree.fromstring(forms["image/svg+xml"]).itertext())
        self.assertEqual((720, 440), png_size(forms["image/png"]))
        picture = self.kernel.result("ty.zeros({ 3, 8, 9 }, { dtype = 'uint8' })")
        self.assertEqual((9, 8), png_size(picture["image/png"]))
        _, messages = self.kernel.run("""
            print(1) print(f) print(2)
            for i = 1, 2 do display(i, { display_id = "n" }) end""")
        kinds = [message["msg_type"] for message in messages[2:-1]]
        self.assertEqual(["stream", "display_data", "stream", "display_data", "update_display_data"], kinds)
        self.assertEqual(messages[5]["content"]["transient"], messages[6]["content"]["transient"])

    def test_progress(self):
        _, messages = self.kernel.run("""
            local bar = ty.progress(2, { label = "<b>", interval = 0 })
            bar:update() bar:update() bar:close()""")
        (first,), last = of_kind(messages, "display_data"), of_kind(messages, "update_display_data")[-1]
        self.assertEqual((first["transient"], ""), (last["transient"], printed(messages, "stderr")))
        self.assertRegex(first["data"]["text/html"], r'<progress value="0.5000">.*&lt;b&gt;  50% 1/2')
        self.assertIn("100% 2/2", last["data"]["text/plain"])

    def test_editing(self):
        client, reply = self.kernel.client, self.kernel.reply
        self.kernel.run("local layer = nn.Linear(2, 2)")
        code = "print('😀é')\nlayer:zero_g()"
        found = reply(client.complete(code, len(code) - 2))
        self.assertEqual(["zero_grad"], found["matches"])
        self.assertEqual("zero_g", code[found["cursor_start"] : found["cursor_end"]])
        self.assertEqual([], reply(client.complete("no.such.thi"))["matches"])
        for code, cursor in [("ty.matmul", 5), ("ty.matmul(f(a), ", 16)]:
            self.assertIn("ty.matmul(", reply(client.inspect(code, cursor))["data"]["text/plain"])
        self.assertFalse(reply(client.inspect("no_such_name"))["found"])
        self.assertIn("nn.Conv2d(", printed(self.kernel.run("?Conv2d")[1]))
        for code, status in [
            ("a = 1\na", "complete"),
            ("for i = 1, 2 do", "incomplete"),
            ("a = )", "invalid"),
        ]:
            self.assertEqual(status, reply(client.is_complete(code))["status"])
        self.assertEqual([], reply(client.history())["history"])

    def test_only_genuine_messages_count(self):
        self.kernel.run("runs = 0")
        info, right = self.kernel.manager.get_connection_info(), self.kernel.client.session
        for channel, kind in [("shell", "execute_request"), ("control", "shutdown_request")]:
            with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
                socket.connect(f"tcp://127.0.0.1:{info[channel + '_port']}")
                content = {"code": "runs = runs + 1"}
                genuine = right.serialize(right.msg(kind, content))
                for key in [b"", b"another key"]:
                    Session(key=key).send(socket, kind, content)
                for frames in [[b""], genuine[:3], [*genuine[:5], b'{"code": "runs = 50"}']]:
                    socket.send_multipart(frames)
                for _ in range(2 if channel == "shell" else 0):
                    socket.send_multipart(genuine)
                right.send(socket, "kernel_info_request", {})
                while (
                    self.assertTrue(socket.poll(PATIENCE * 1000))
                    or b"banner" not in socket.recv_multipart()[-1]
                ):
                    pass
        self.assertEqual("1", self.kernel.value("runs"))
        self.assertEqual(11, self.kernel.log.read_text().count("dropped a message"))

    def test_listens_only_where_it_was_told(self):
        info, process = (
            self.kernel.manager.get_connection_info(),
            pathlib.Path(f"/proc/{self.kernel.process.pid}"),
        )
        own = {os.readlink(path) for path in (process / "fd").iterdir()}
        rows = [
            line.split() for path in (process / "net").glob("tcp*") for line in path.read_text().splitlines()
        ]
        listening = {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
        self.assertEqual(
            {f"0100007F:{port:04X}" for name, port in info.items() if name.endswith("_port")}, listening
        )


class Lifetime(unittest.TestCase):
    def test_a_busy_kernel_on_unix_sockets_beats_and_shuts_down(self):
        kernel = Kernel(transport="ipc")
        self.addCleanup(kernel.close)
        kernel.published(kernel.client.execute("while true do end"), until=lambda content: "code" in content)
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.connect(f"ipc://{kernel.manager.ip}-{kernel.manager.hb_port}")
            socket.send(b"beat")
            self.assertEqual(b"beat", socket.poll(PATIENCE * 1000) and socket.recv())
        self.assertEqual({"status": "ok", "restart": True}, kernel.control("shutdown_request", restart=True))
        self.assertEqual(0, kernel.process.wait(PATIENCE))

    def test_encryption(self):
        kernel = Kernel(transport_encryption="required")
        self.addCleanup(kernel.close)
        self.assertIn("curve_secretkey", json.loads(pathlib.Path(kernel.manager.connection_file).read_text()))
        self.assertEqual("2", kernel.value("1 + 1"))

    def test_ends_with_its_parent(self):
        with tempfile.TemporaryDirectory() as folder:
            manager = KernelManager(kernel_name="tycho", transport="ipc", ip=f"{folder}/socket")
            manager.write_connection_file()
            script = f'"$@" & while [ ! -e {folder}/socket-{manager.hb_port} ]; do sleep 0.05; done'
            environment = {**os.environ, **manager.kernel_spec.env, "JPY_PARENT_PID": "1"}
            command = ["sh", "-c", script, "sh", *manager.format_kernel_cmd()]
            # This returns once the kernel, too, has closed the pipes.
            ended = subprocess.run(command, env=environment, capture_output=True, timeout=PATIENCE)
            self.assertEqual(b"", ended.stderr)

    def test_tutorial(self):
        notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
        nbformat.validate(notebook)
        with tempfile.TemporaryDirectory() as folder:
            nbclient.execute(notebook, cwd=folder, timeout=300)
        nbformat.validate(notebook)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        self.assertEqual(1, sum("image/svg+xml" in output.get("data", {}) for output in outputs))
        self.assertRegex(outputs[-1]["text"], r"accuracy: (9[5-9]|100)\.")


if __name__ == "__main__":
    unittest.main()
