"""A wrapped kernel in another language: Debian's r-cran-irkernel."""

import shutil
from pathlib import Path

import pytest

from tests.real.components import venv_with

pytestmark = [pytest.mark.real, pytest.mark.timeout(300)]

KERNELSPEC = Path("/usr/lib/R/site-library/IRkernel/kernelspec")
STUDENT = """
import threading
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="course-r")
def show(message):
    print(message["content"].get("text", ""), end="")
def run(cell):
    client.execute_interactive(cell, output_hook=show, timeout=30)
STATE = 'cat(Sys.getenv(c("CUDA_VISIBLE_DEVICES", "GPUVALET_SHARE_MIB")), exists("x"), fill=TRUE)'
run("x <- 1")
threading.Timer(2, manager.interrupt_kernel).start()
run("Sys.sleep(600)")
run(STATE)
manager.restart_kernel()
client.wait_for_ready(60)
run(STATE)
manager.shutdown_kernel()
"""


def test_an_r_kernel_gets_its_share_and_can_be_interrupted_and_restarted(machine, tmp_path):
    if not KERNELSPEC.exists():
        pytest.skip("needs r-cran-irkernel")
    machine.configure('[interactive]\nmem = "4G"\n')
    machine.occupy(0, "--mem", 22000)
    shutil.copytree(KERNELSPEC, machine.folder / ".local/share/jupyter/kernels/course-r")
    machine.gpu("kernel", "install", "--user", "course-r")
    out, err = machine.spawn([venv_with("jupyter_client", tmp_path / "venv") / "python", "-c", STUDENT]).communicate()
    assert out == "1 4096 TRUE\n1 4096 FALSE\n", err
