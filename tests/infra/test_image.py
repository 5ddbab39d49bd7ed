import tomllib


def test_hadolint_accepts_the_dockerfile(tool, programs, infra):
    assert programs.run([tool("hadolint"), "--format=json", infra / "Dockerfile"]).stdout.strip() == "[]"


def test_the_build_context_holds_what_the_package_links_to(infra):
    root = infra.parent.resolve()
    admitted = {line[1:] for line in (root / ".dockerignore").read_text().splitlines() if line[:1] == "!"}
    links = [path for path in (root / "skerry").iterdir() if path.is_symlink()]
    assert admitted >= {str(link.resolve().relative_to(root)) for link in links} > {"flows"}
    assert "infra" not in admitted  # where .env is


def test_the_image_installs_the_vllm_that_the_package_names(infra):
    project = tomllib.loads((infra.parent / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["vllm"]
    assert f'"{requirement}"' in (infra / "Dockerfile").read_text()
