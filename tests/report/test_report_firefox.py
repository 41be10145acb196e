"""The report page in Firefox, which gives each local file its own storage. Playwright needs a patched Firefox build."""

import json
import shutil

import pytest
from marionette_driver import By
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from dop_rt.data.content_id import compute_content_id
from tests.helpers import make_test_image, wait_until
from tests.report.page_helpers import read_csv_rows, read_page_data


@pytest.fixture
def firefox(tmp_path):
    """A headless Firefox with a new profile and no network, which downloads to `tmp_path / "Downloads"`."""
    firefox_path = shutil.which("firefox-esr") or shutil.which("firefox")
    if not firefox_path:
        pytest.skip("firefox is not on PATH")
    preferences = {
        "browser.download.alwaysOpenPanel": False,
        "browser.download.dir": str(tmp_path / "Downloads"),
        "browser.download.folderList": 2,  # use browser.download.dir
        "network.dns.disabled": True,
        "network.proxy.type": 0,
    }
    (tmp_path / "Downloads").mkdir()
    options = {"app": "fxdesktop", "headless": True, "workspace": str(tmp_path), "gecko_log": str(tmp_path)}
    driver = Marionette(bin=firefox_path, port=0, prefs=preferences, **options)
    try:
        driver.start_session()
        yield driver
    finally:
        driver.cleanup()


def send_keys(firefox, keys):
    firefox.actions.sequence("key", "keyboard").send_keys(keys).perform()


def get_text(firefox, selector):
    return firefox.find_element(By.CSS_SELECTOR, selector).text


def download_corrections(firefox, output_path):
    send_keys(firefox, "d" + Keys.ESCAPE)
    downloads = wait_until(lambda: [path for path in output_path.parent.glob("Downloads/*.csv") if path.stat().st_size])
    return downloads[0].rename(output_path)


def test_answers_persist_across_reports_and_are_downloaded(firefox, run_cli, image_directory, tmp_path):
    def open_report(labels, *options):
        top = [{"label": label, "score": 0.3} for label in labels]
        rows = [{"path": f"images/{index:02}.png", **top[0], "top": top} for index in range(4)]
        (tmp_path / "out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert run_cli("report", tmp_path / "out.jsonl", *options).exit_code == 0
        firefox.navigate((tmp_path / "out.html").as_uri())

    def make_row(index, label):
        path = image_directory / f"{index:02}.png"
        return [str(path), label, compute_content_id(path)]

    make_test_image(0, (1200, 900)).save(image_directory / "00.png")
    open_report(["dog", "cat"])
    format_1_key = f"dop-rt report {read_page_data(tmp_path / 'out.html')['format1StorageKey']}"
    format_1_value = json.dumps([[str(image_directory / "03.png"), {"answer": []}]])
    firefox.execute_script("localStorage.setItem(...arguments)", [format_1_key, format_1_value])
    firefox.refresh()
    assert get_text(firefox, "#progress") == "0 confirmed, 1 corrected"

    send_keys(firefox, " ")
    wait_until(lambda: firefox.execute_script("return document.querySelector('#viewer img').naturalWidth") == 1200)
    label_button = firefox.find_elements(By.CSS_SELECTOR, "#viewer .choice")[1]
    firefox.actions.sequence("pointer", "mouse").click(label_button).click().perform()
    assert get_text(firefox, "#position") == "2 of 4"
    send_keys(firefox, f"{Keys.ESCAPE}/do{Keys.RETURN}")
    first_path = download_corrections(firefox, tmp_path / "first.csv")
    assert sorted(read_csv_rows(first_path)[1:]) == [make_row(0, "cat"), make_row(1, "dog"), make_row(3, "")]

    send_keys(firefox, Keys.LEFT + "2")
    open_report(["dog", "cat", "owl"], "--corrections", first_path)
    second_path = download_corrections(firefox, tmp_path / "second.csv")
    assert sorted(read_csv_rows(second_path)[1:]) == [make_row(0, "cat"), make_row(1, "cat"), make_row(3, "")]
