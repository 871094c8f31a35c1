def mill():
    return 42
