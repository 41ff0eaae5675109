RATES = {'a': 1}
