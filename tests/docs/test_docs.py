"""The README and the manual: their blocks are run, the flags and settings that they name exist, and links resolve."""

import argparse
import gzip
import importlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import msgspec
import pytest
from helpers import BRIEF_TRAINING, DATA, REPO, STAND_INS, TOOLS, run
from image import SITE
from logs import WELL, burn_log, nccl_log
from markdown_it import MarkdownIt
from saved import BOOT, dmesg
from stored_runs import NODE_STAGE, B, store

from gpu_probe import _checks, _cli
from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay, read_file

PAGES = {
    path: MarkdownIt().enable("table").parse(path.read_text())
    for path in [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]
}
COMMANDS = list(_cli._COMMANDS)

# Every other line of a shell block is run.
NOT_RUN = {
    r"make (probe|test)\b|\. \.venv/": "these fetch torch, and would run this suite",
    r"python3 -m venv |pip install |grep .* pip install ": "these need an index; test_packaging.py does without one",
    r"docker ": "needs Docker, a registry or a GPU; test_image.py builds and runs the image without them",
    r"enroot import |apptainer build ": "these read from Docker or a registry",
}
# And must exit 0, but for these.
EXIT_CODES = {"--inject": 1, "slurm-4711.out": 3}
EXIT_CODES |= {"--only pulse": 3, "--only rdma": 3}  # They find no GPU and no RDMA port here.

REHEARSAL = f"--device cpu --ranks 1 --duration 1 --skip packages,framework {' '.join(BRIEF_TRAINING)}"
LOAD = r"gpu-probe (run|plan|node|fabric|train)\b(?!.*--level passive)"
# For the mini-cluster's size, and for a machine with no GPU.
CHANGES = {
    "--gpus-per-node=8": "--gpus-per-node=1",
    "--node gpu0007": "--node gpu0002",
    "--nodes=18": "--nodes=4",
    r"(?<=[ =])16\b": "3",
    r"gpu\[0001,[\d,]+\]": "node[1-4]",
    r"--duration \d+[mh]": "--duration 1",
    LOAD: rf"\g<0> {REHEARSAL}",
    r"gpu-probe drill(?= +#)": r"\g<0> --only state",  # test_drill.py runs the whole.
    "gpu-probe drill": r"\g<0> --device cpu",
    'PROBE_ARGS="': rf"\g<0>{REHEARSAL} ",
    "--tensor-model-parallel-size": r"--ranks 8 \g<0>",
    r"(?m)^srun (?=.*--gpus-per-node.* \$image )": r"NVIDIA_VISIBLE_DEVICES=void \g<0>",
    "--container-mounts=": rf"\g<0>{SITE}:{SITE}:ro,",
}
# Slurm's, nvidia-smi's, Docker's and a benchmark's, where the text names one without its program.
OTHERS_FLAGS = """--gpus-per-node --gres --gpus --exclusive --cpus-per-gpu --mem-per-gpu --time --mem --cpus-per-task
--overlap --no-kill --kill-on-bad-exit --wait --exclude --export --partition --query-gpu --build-arg --rounds
--account --cpu-bind --no-requeue --skip-kmod --skip-limit-conf --no-verify --enable-ngc --log-dir"""


def blocks(language):
    return {
        f"{page.name}:{token.map[0] + 1}": token.content.replace("\\\n", "")
        for page, tokens in PAGES.items()
        for token in tokens
        if token.type == "fence" and token.info == language
    }


def inline(page, *kinds):
    return [child for token in PAGES[page] for child in token.children or () if child.type in kinds]


def spans(page):
    return [token.content for token in inline(page, "code_inline")]


def needs(script):
    on_slurm = re.search(r"\b(srun|sbatch) (?!>)|gpu-probe (drain|retest)", script)
    return "image" if ".sqsh" in script else "slurm" if on_slurm else None


def scripts(needing):
    for where, block in blocks("sh").items():
        lines = [line for line in block.splitlines() if line and not re.match("|".join(NOT_RUN), line)]
        script = "\n".join(lines)
        if any(not line.startswith("#") for line in lines) and needs(script) == needing:
            slow = needing or re.search(f"{LOAD}|gpu-probe drill", script)
            yield pytest.param(script, id=where, marks=[pytest.mark.long] if slow else [])


def changed(script):
    for pattern, replacement in CHANGES.items():
        script = re.sub(pattern, replacement, script)
    return script


def assert_runs(script, *on):
    """`bash -e` would let the first half of `a && b` fail."""
    checked = ["set -o pipefail"]
    for line in changed(script).splitlines():
        code = next((code for sign, code in EXIT_CODES.items() if sign in line), 0)
        checked += [line, f"[[ $? == {code} ]] || {{ echo failed: {shlex.quote(line)}; exit 1; }}"]
    result = run(*on, "bash", "-c", "\n".join(checked))
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout[-3000:]


@pytest.fixture
def clone(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (*REPO.glob("*.sh"), *REPO.glob("*.sbatch")):
        shutil.copy(path, tmp_path)
    Path("site.toml").touch()  # The manual's own describes other hardware.


@pytest.mark.parametrize("script", list(scripts(None)))
def test_a_shell_block_runs(script, clone, node, small_model):
    node.tools.install("gpu_burn", burn_log(*[WELL] * 8))
    node.tools.install("all_reduce_perf", nccl_log(8))
    if "nvidia-smi -q" in script:
        node.tools.install("nvidia-smi", (DATA / "nvidia-smi/q.txt").read_text())
    shutil.copy(DATA / "gpu-burn/ok-h200.txt", "slurm-1234.out")
    shutil.copy(DATA / "jobs/job-user-exception.txt", "slurm-4711.out")
    Path("dmesg.txt.gz").write_bytes(gzip.compress(dmesg(BOOT).encode()))
    if "ACCEPTED_RUN_DIR" in script:  # A baseline needs speeds.
        store("ACCEPTED_RUN_DIR", **NODE_STAGE, days_ago=1)
        store("RUN_DIR", **NODE_STAGE)
    elif re.search("RUN_DIR|gpu-probe-results", script):
        shutil.copytree(store("RUN_DIR", level="passive", days_ago=1), "gpu-probe-results/1")
        store("RETEST_DIR", nodes=[B], level="passive")
    assert_runs(script)


def assert_runs_on(cluster, script, monkeypatch):
    monkeypatch.setenv("PROBE_ARGS", REHEARSAL)
    if script.startswith("#!"):
        run("sbatch", input=changed(script), check=True)
    else:
        # On the head node, as Pyxis's stand-in calls the real srun. There the clients need no wrappers.
        path = os.environ["PATH"].replace(f"{os.environ['MINI_CLUSTER_DIR']}/bin:", "")
        assert_runs(script, TOOLS / "mini-cluster.sh", "exec", "head", "env", f"PATH={path}")
    cluster.wait_until_empty()
    logs = [path.read_text()[-3000:] for path in Path().glob("slurm-*.out")]
    states = re.findall(r"JobState=(\w+)", Path(os.environ["MINI_CLUSTER_DIR"], "log/jobcomp.log").read_text())
    assert set(states) == (set() if re.search("gpu-probe (drain|retest)", script) else {"COMPLETED"}), logs


@pytest.mark.slurm
@pytest.mark.parametrize("cluster", [4], indirect=True)
@pytest.mark.parametrize("script", list(scripts("slurm")))
def test_a_shell_block_runs_on_slurm(script, clone, cluster, monkeypatch):
    shutil.copytree(DATA / "schema-1/state-fail", "RUN_DIR")
    Path("your-training.sh").symlink_to(shutil.which("hostname"))
    assert_runs_on(cluster, script, monkeypatch)
    assert list(cluster.reasons) == ["node1"] * ("gpu-probe drain" in script)


@pytest.mark.slurm
@pytest.mark.image
@pytest.mark.parametrize("cluster", [4], indirect=True)
@pytest.mark.parametrize("script", list(scripts("image")))
def test_a_shell_block_runs_under_pyxis(script, clone, images, cluster, monkeypatch):
    shutil.copy(images.for_pyxis(), "gpu-probe.sqsh")
    monkeypatch.setenv("PATH", str(STAND_INS / "pyxis"), prepend=":")
    monkeypatch.setenv("TEST_PYXIS_LOG", os.devnull)
    monkeypatch.setenv("CONTAINER_MOUNTS", f"{SITE}:{SITE}:ro")
    assert_runs_on(cluster, script, monkeypatch)


@pytest.mark.parametrize("where", [where for where, block in blocks("python").items() if "CHECK = " not in block])
def test_a_python_block_runs(where):
    store("RUN_DIR", level="passive")
    result = run(sys.executable, "-c", blocks("python")[where])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("where", blocks("toml"))
def test_a_toml_block_is_a_config(where):
    Path("site.toml").write_text(blocks("toml")[where])
    config = overlay(Config(), read_file(Path("site.toml")))
    assert config != Config() and _checks.select(config)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_no_block_escapes_by_its_language(page):
    """A `text` block is output, a diagram or another program's file."""
    for token in (token for token in PAGES[page] if token.type in ("fence", "code_block")):
        assert token.info in ("sh", "python", "toml", "text"), token.content
        assert token.info != "text" or not re.search(r"gpu-probe \w+ -", token.content), token.content


def test_every_excuse_is_still_needed():
    text = "\n".join(blocks("sh").values())
    assert [sign for sign in (*NOT_RUN, *EXIT_CODES, *CHANGES) if not re.search(sign, text)] == []


def parser_of(name):
    """It takes a fragment too, and a placeholder for a number or a choice."""
    assert name in COMMANDS
    parser = argparse.ArgumentParser(prog=f"gpu-probe {name}", allow_abbrev=False)
    importlib.import_module(f"gpu_probe._cli.{name}").add_arguments(parser)
    for action in parser._actions:
        action.required, action.type = False, None
        action.choices = action.choices and [*action.choices, "NAME"]
    return parser


ENTRY_POINTS = {
    r"python -m gpu_probe\.runner --test": "gpu-probe node",
    r"\S*gpu_probe[./]train(\.py)?": "gpu-probe train",
}


def command_lines(page):
    shell = [line for where, block in blocks("sh").items() if where.startswith(page.name) for line in block.split("\n")]
    for text in (*shell, *spans(page)):
        # Of a synopsis, all that is optional and the first of each choice.
        text = re.sub(r"(?<=\w)\|\S+", "", re.sub(r"(?<= )\[([^]]*)\]", r"\1", text)).partition(" #")[0]
        for entry_point, command in ENTRY_POINTS.items():
            text = re.sub(entry_point, command, text)
        text = re.sub(rf"^(?=({'|'.join(COMMANDS)}) --)", "gpu-probe ", text)
        for name, rest in re.findall(r"(?<!-t )(?<!tag )gpu-probe (\w+)\b([^&|>)]*)", text):
            yield name, shlex.split(rest)


@each_page
def test_the_commands_parse(page):
    for name, arguments in command_lines(page):
        parser_of(name).parse_args(arguments)


@each_page
def test_a_flag_that_is_named_alone_exists(page):
    known = {flag for name in COMMANDS for flag in parser_of(name)._option_string_actions} | {*OTHERS_FLAGS.split()}
    named = {flag for span in spans(page) if span.startswith("--") for flag in re.findall(r"--\w[\w-]*", span)}
    assert named <= known


def test_every_command_and_flag_is_in_the_manual():
    listed = {name for name, _ in command_lines(REPO / "docs/commands.md")}
    text = "".join(page.read_text() for page in PAGES)
    actions = [action for name in COMMANDS if name != "batch" for action in parser_of(name)._actions]
    flags = {flag for action in actions if action.help != argparse.SUPPRESS for flag in action.option_strings}
    assert (listed, flags - set(re.findall(r"--[\w-]+", text))) == (set(COMMANDS), {"-h", "--help"})


def test_the_settings_that_are_named_exist_and_none_is_left_out():
    defaults = msgspec.to_builtins(Config())
    stored_limits = set(defaults["limits"])  # Some are stored under an older name, which a config file may use too.
    defaults["limits"] = msgspec.structs.asdict(Config().limits)
    defaults["drain"] = msgspec.structs.asdict(Config().drain)
    named = [span for page in PAGES for span in spans(page)]
    for section, key in re.findall(
        r"^(limits|timeouts|fabric|train|drain)\.(?!py)(\w+)", "\n".join(named), re.MULTILINE
    ):
        assert key in defaults[section]
    keys = {key for name, value in defaults.items() for key in (value if value and isinstance(value, dict) else [name])}
    as_options = {span.split()[0][2:].replace("-", "_") for span in named if span.startswith("--")}
    assert (keys | stored_limits) - as_options - set(spans(REPO / "docs/configuration.md")) == set()


def anchors(page):
    """As GitHub makes them."""
    tokens = PAGES[page]
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    for token in inline(page, "link_open", "image"):
        path, _, anchor = (token.attrs.get("href") or token.attrs["src"]).partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{target.name}#{anchor}"


@each_page
def test_the_source_files_that_are_named_exist(page):
    folders = [REPO, REPO / "src/gpu_probe"]
    named = [span for span in spans(page) if re.fullmatch(r"(_[a-z]+|src|tests|benchmarks|examples)/[\w./-]*", span)]
    assert [path for path in named if not any((folder / path).exists() for folder in folders)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {target for target, _ in links(REPO / "README.md")} <= {REPO / "README.md"}
