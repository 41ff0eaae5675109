def pytest_configure(config):
    config.addinivalue_line("markers", "differential: compares a notebook with and without nbsafe, in many libraries")
