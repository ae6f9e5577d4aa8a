import pytest

import llamapy
from llamapy import native


@pytest.fixture(scope="module")
def has_mtp():
    return native.llamapy_load_mtp(native.llama_model_default_params())


@pytest.fixture
def hybrid(mtp_file, has_mtp):
    return llamapy.Model(mtp_file()) if has_mtp else pytest.skip("this engine has no MTP")
