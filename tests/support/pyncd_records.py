"""pyncd documents written out by hand, so that the reader is not tested only against the writer."""

TILED = {"__registered__": "enum", "type": "WeaveMode", "name": "TILED"}


def record(kind, /, **fields):
    return {"__type__": kind, **fields}


def integer(value):
    return record("Integer", _value=value)


REALS = record("Reals")


def natural(bound):
    return record("Natural", max_value=integer(bound))


class Document:
    def __init__(self):
        self.repository = {}

    def stored(self, kind, name, **fields):
        number = 7919 * (len(self.repository) + 1)
        uid = record(
            "UID",
            _type={"__registered__": "type", "repr": kind},
            _id=number,
            _name=record("DynamicName", body=name, subscript=None, settings=None),
        )
        self.repository[str(number)] = record(kind, uid=uid, **fields)
        return {"__ref__": number}

    def axis(self, name, size=None, kind="RawAxis"):
        return self.stored(kind, name, _size=integer(size) if size else self.stored("FreeNumeric", name))

    def of(self, data):
        return {"uid_repository": self.repository, "data": data}


def weave(*shape, datatype=REALS):
    return record("Weave", datatype=datatype, _shape=list(shape))


def rearrangement(mapping, dom):
    return record("Rearrangement", mapping=list(mapping), _dom=list(dom))


def broadcasted(kind, inputs, outputs, reindexings, /, **fields):
    operator = record(kind, **{"name": None, **fields})
    return record("Broadcasted", operator=operator, input_weaves=inputs, output_weaves=outputs, reindexings=reindexings)


def whole(kind, source, result, /, **fields):
    """An operator on one whole vector."""
    return broadcasted(kind, [weave(source)], [weave(result)], [rearrangement([], [])], **fields)


def entrywise(kind, axis, /, **fields):
    return broadcasted(kind, [weave(TILED)], [weave(TILED)], [rearrangement([0], [axis])], **fields)


def composed(*parts):
    return record("Composed", content=list(parts))


def compressed(document):
    values = []

    def add(x):
        if isinstance(x, dict):
            entry = [2, [add(part) for pair in x.items() for part in pair]]
        else:
            entry = [1, [add(item) for item in x]] if isinstance(x, list) else [0, x]
        if repr(entry) not in places:
            places[repr(entry)] = len(values)
            values.append(entry)
        return places[repr(entry)]

    places = {}
    return {"export_form": "compressed", "version": 1, "data": add(document), "value_repository": values}
