"""Makes the pictures in docs/images from a real session: `python -m tests.browser.screenshots [FOLDER]`."""

import sys
import tempfile
from pathlib import Path

from tests.browser import packages
from tests.browser.app import App, expect
from tests.browser.server import Server, chromium

THEMES = {
    "light": "JupyterLab Light",
    "dark": "JupyterLab Dark",
    "high-contrast": "JupyterLab Dark High Contrast",
}
CELLS = [
    "%load_ext nbsafe\nfrom multiprocessing import get_context\nimport numpy as np\n\n"
    "samples = np.random.default_rng(0).normal(size=250_000)",
    "def bootstrap(seed):\n    return np.random.default_rng(seed).choice(samples, len(samples)).mean()",
    "import joblib\n\n"
    'with joblib.parallel_config("multiprocessing"):\n'
    "    means = joblib.Parallel(2)(joblib.delayed(bootstrap)(seed) for seed in range(100))\n"
    "float(np.std(means))",
]


def shoot(app, notebook, name, folder, prepare):
    for suffix, theme in THEMES.items():
        app.choose_theme(theme)
        prepare()
        top, bottom = notebook.cell(1).bounding_box(), notebook.cell(2).bounding_box()
        clip = {**top, "height": bottom["y"] + bottom["height"] - top["y"]}
        app.page.screenshot(path=folder / f"{name}-{suffix}.png", clip=clip)
        app.page.mouse.move(0, 0)


def photograph(app, folder):
    app.visit("lab")
    app.command("application:toggle-left-area")
    notebook = app.open(*CELLS)
    notebook.run(0, 1, 2)
    expect(notebook.squiggles).to_have_count(1)
    shoot(app, notebook, "warning", folder, lambda: notebook.select(1))

    def show_tooltip():
        notebook.badges.hover()
        expect(app.tooltip).to_contain_text("samples")

    notebook.fix.click()
    expect(notebook.output(2)).to_contain_text("0.00")
    shoot(app, notebook, "portable", folder, show_tooltip)


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else packages.ROOT / "docs" / "images"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _, wheel = packages.build(scratch / "release")
        packages.install(wheel, scratch / "installed")
        with Server(scratch, scratch / "installed") as server, chromium() as browser:
            photograph(App(browser, server, viewport={"width": 980, "height": 900}, device_scale_factor=1.5), folder)


if __name__ == "__main__":
    main()
