from streamidx.cli.terminal import format_size


def test_sizes_have_three_digits_and_no_exponent():
    sizes = [0, 999, 1000, 999.7 * 2**10, 999.4 * 2**20, 2**40]
    assert list(map(format_size, sizes)) == ["0 B", "999 B", "0.977 KB", "0.976 MB", "999 MB", "1 TB"]
