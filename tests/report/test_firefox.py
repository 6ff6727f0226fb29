"""The report in Firefox. Playwright cannot drive an ordinary build of it, so the page checks itself."""

import json
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from tests.report.browsing import EMPTY_FIGURES, SPOILT_TEXTS

_PREFERENCES = """
user_pref("devtools.console.stdout.content", true);
user_pref("dom.allow_scripts_to_close_windows", true);
user_pref("datareporting.policy.dataSubmissionEnabled", false);
"""
_ERRORS = "<script>const errors = []; addEventListener('error', (event) => errors.push(event.message));</script>"
_CHECKS = f"""<script>
addEventListener("load", async () => {{
  try {{
    const empty = await ({EMPTY_FIGURES})();
    const spoilt = ({SPOILT_TEXTS})(document.querySelector("main"));
    const saved = new Promise((resolve) => (download = (name, blob) => resolve(blob.text())));
    document.querySelector('a[download="references.bib"]').click();
    const found = {{ errors, empty, spoilt, cited: (await saved).split(",")[0] }};
    console.log(`found ${{encodeURIComponent(JSON.stringify(found))}} `);
  }} finally {{
    window.close();
  }}
}});
</script>"""


@pytest.mark.thorough
def test_every_figure_is_drawn_and_a_file_is_unpacked(examined_run, tmp_path):
    if not (firefox := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("This test needs Firefox on the PATH.")
    page = (examined_run / "report.html").read_text(encoding="utf-8").replace("<body>", f"<body>{_ERRORS}", 1)
    (tmp_path / "report.html").write_text(page + _CHECKS, encoding="utf-8")
    (tmp_path / "user.js").write_text(_PREFERENCES)
    command = [firefox, "--headless", "--offline", "--profile", tmp_path, (tmp_path / "report.html").as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False).stdout
    found = json.loads(unquote(output.partition("found ")[2].partition(" ")[0]))
    assert found == {"errors": [], "empty": [], "spoilt": [], "cited": "@misc{worldprobe"}
