"""Tab is pressed in each real shell, set up as `gpu completion --help` says."""

import shutil

import pexpect
import pytest

from tests.real.components import require

pytestmark = pytest.mark.real

# Ctrl-T writes the line as it stands to a file, and clears it.
SET_UP = {
    "bash": (
        ".bashrc",
        """eval "$(gpu completion bash)"
        save() { echo "$READLINE_LINE" > line; READLINE_LINE=; printf 'sa%s\\n' ved; }
        bind -x '"\\C-t": save'
        PS1='ready> '""",
    ),
    "zsh": (
        ".zshrc",
        """autoload -U compinit; compinit -u
        eval "$(gpu completion zsh)"
        save() { echo "$BUFFER" > line; BUFFER=; printf 'sa%s\\n' ved }
        zle -N save; bindkey '^T' save
        PS1='ready> '""",
    ),
    "fish": (
        ".config/fish/config.fish",
        """mkdir -p ~/.config/fish/completions ~/.local/share/fish/generated_completions
        gpu completion fish > ~/.config/fish/completions/gpu.fish
        bind \\ct 'commandline > line; commandline ""; printf "sa%s\\n" ved'
        function fish_prompt; echo 'ready> '; end""",
    ),
}
COMPLETIONS = {
    "gpu subm": "gpu submit",
    "gpu --js": "gpu --json",
    "gpu submit --retr": "gpu submit --retries",
    "gpu run --priority hi": "gpu run --priority high",
    "gpu daemon inst": "gpu daemon install",
    "gpu daemon install --dry": "gpu daemon install --dry-run",
    "gpu --from capt": "gpu --from capture.xml",
    "gpu run -- python capt": "gpu run -- python capture.xml",
}


@pytest.mark.parametrize("name", SET_UP)
def test_tab_completes_commands_options_and_files(machine, name):
    require(name)
    start_up, script = machine.folder / SET_UP[name][0], SET_UP[name][1]
    start_up.parent.mkdir(parents=True, exist_ok=True)
    start_up.write_text(script + "\n")
    (machine.cwd / "capture.xml").touch()
    completed = {}
    with pexpect.spawn(shutil.which(name), ["-i"], env={**machine.env, "TERM": "xterm"}, cwd=machine.cwd) as shell:
        shell.expect("ready> ")
        for typed in COMPLETIONS:
            shell.send(f"{typed}\t\x14")
            shell.expect("saved")
            completed[typed] = (machine.cwd / "line").read_text().strip()
    assert completed == COMPLETIONS
