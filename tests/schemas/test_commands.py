"""What only the installed command shows of a spec: its locale, and its messages as printed."""


def test_an_ascii_locale_gives_no_traceback(lab):
    lab.write(".skyignore", "café\n")
    lab.write("café", "")
    lab.spec(workdir=".", file_mounts={"/data": "café"}, run="r", watch={"run": ["é*"]})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    said = lab.run("plan", "train.yaml", env=ascii_only, code=1).err
    assert said.count("error:") == 1 and "LANG=C.UTF-8" in said


def test_validate_and_plan_say_that_a_file_for_another_cloud_runs_with_the_flag(lab):
    lab.write("train.yaml", "run: a\nresources:\n  infra: azure/eastus\n")
    for command in ("validate", "plan"):
        said = lab.run(command, "train.yaml", code=1).err
        assert "train.yaml:3:3: error: Cloud not available" in said and "--cloud aws" in said
        lab.run(command, "train.yaml", "--cloud", "aws")
    lab.write("train.yaml", "resources: {any_of: [{cloud: lambda}, {cloud: aws}]}")
    assert "no lambda cloud" in lab.run("validate", "train.yaml").err
    assert "Use --num-nodes" in lab.run("validate", "train.yaml", "--workers", "node=2", code=1).err
