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
    "%load_ext nbsafe\nimport numpy as np\nfrom joblib import Parallel, delayed\nfrom numba import guvectorize\n\n"
    "weights = np.full(1000, 0.001)\nblocks = np.arange(6000.0).reshape(3, 2, 1000)",
    '@guvectorize("(f8[:], f8[:])", "(n)->()", target="parallel")\n'
    "def score(row, out):\n    out[0] = (row * weights).sum()",
    "Parallel(n_jobs=2)(delayed(score)(block) for block in blocks)",
]


def shoot(app, path, first, last):
    top, bottom = first.bounding_box(), last.bounding_box()
    app.page.screenshot(path=path, clip={**top, "height": bottom["y"] + bottom["height"] - top["y"]})


def photograph(app, folder):
    app.visit("lab")
    app.command("application:toggle-left-area")
    notebook = app.open(*CELLS, "", "")
    notebook.run(0, 1, 2)
    notebook.select(4)  # so that its outline is not in the picture
    expect(notebook.squiggles).to_have_text(["score"])
    for suffix, theme in THEMES.items():
        app.choose_theme(theme)
        shoot(app, folder / f"warning-{suffix}.png", notebook.cell(1), notebook.cell(2))

    notebook.fix.click()
    notebook.wait_for_counts([1, 2, 4, None, None])
    expect(notebook.output(2)).to_contain_text("499.5")
    notebook.select(4)
    app.dismiss_notifications()
    app.choose_theme(THEMES["light"])
    expect(app.hover(notebook.badges)).to_contain_text("weights")
    shoot(app, folder / "portable-light.png", notebook.cell(0), notebook.cell(2))

    app.page.mouse.move(0, 0)
    notebook.set_source(3, "%portable")
    notebook.run(3)
    notebook.select(4)
    expect(notebook.output(3)).to_contain_text("weights")
    shoot(app, folder / "listing-light.png", notebook.cell(3), notebook.cell(3))


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else packages.ROOT / "docs" / "images"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _, wheel = packages.build(scratch / "release")
        packages.install(wheel, scratch / "installed")
        with Server(scratch, scratch / "installed") as server, chromium() as browser:
            photograph(App(browser, server, viewport={"width": 1150, "height": 900}, device_scale_factor=1.5), folder)


if __name__ == "__main__":
    main()
