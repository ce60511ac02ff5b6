import re
import shlex
import tomllib
from pathlib import Path

import numpy as np

from tests.inference.shop import run_command
from tests.serving.servers import serving

ROOT = Path(__file__).parents[2]


def test_the_three_commands_lead_from_a_csv_to_predictions(tmp_path):
    page = (ROOT / "docs/quickstart.md").read_text()
    sample, commands = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("csv", "sh"))
    rows = [
        f"{n % 2},u{n % 7},{['hat', 'shoes'][n % 2]},{n % 9}.5,{n % 5},sale|t{n % 3}\n" for n in range(2000)
    ]
    (tmp_path / "clicks.csv").write_text(sample + "".join(rows))
    (tmp_path / "today.csv").write_text("item,user,price,age,tags\nshoes,new,3.5,2,sale\nhat,u1,3.5,,\n")

    installed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert len(commands.splitlines()) == 3
    for program, *arguments in map(shlex.split, commands.splitlines()):
        module = installed[program].removeprefix("recsys.cli.").removesuffix(":main")
        outcome = run_command(module, tmp_path, *arguments)
        assert outcome.status == 0, outcome.err

    shoes, hat = np.genfromtxt(tmp_path / "predictions.csv", names=True)["probability"]
    assert hat < 0.5 < shoes
    with serving(tmp_path / "artifact") as client:
        _, answer = client.call("/predict", re.search(r"curl .* -d '(.*)'", page)[1])
    assert answer["predictions"]["probability"][0] > 0.5
    assert (tmp_path / "run/summary.png").is_file()
