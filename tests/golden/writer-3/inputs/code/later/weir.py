def weir():
    return 42
