from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import python, two_devices

SCRIPTS = Path(__file__).with_name("scripts")


def test_two_devices_in_one_process(tmp_path):
    python(SCRIPTS / "two_devices.py", **two_devices(tmp_path))


def test_two_processes(tmp_path):
    address = (tmp_path / "group").as_uri()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: python(SCRIPTS / "two_ranks.py", address, RANK=rank), "01"))
