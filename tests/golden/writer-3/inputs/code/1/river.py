def river():
    return 42
