from tests.kit.sound import unlisted

DEFECTS = []


def caught_by(check, complaint, formats="unquantized", dtype="bf16"):
    def enter(unit):
        DEFECTS.append((unlisted(unit), check, complaint, formats, dtype))
        return unit

    return enter


WRONG = "rows are wrong"
