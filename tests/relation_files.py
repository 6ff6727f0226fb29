"""Relations files, as users might write them."""

import json

from tests.space import OBJECTS

SHORT = f"""
objects = {json.dumps(OBJECTS[:12])}

[[axes]]
phrases = ["to the left of", "to the right of"]

[[axes]]
phrases = ["above", "below"]
"""

CHINESE = """
topic = "<script>window.hacked=1</script>"
objects = ["杯子", "书", "笔", "灯", "钟", "盒子", "球", "鞋", "帽子", "碗", "花", "瓶子"]

[[axes]]
phrases = ["左边", "右边"]
paraphrases = ["西边", "东边"]

[[axes]]
phrases = ["=上面", "NA"]
paraphrases = ["北边", "南边"]

[templates]
statement = "{first}在{second}的{phrase}。"
question = "所以{first}在{second}的{phrase}。"
"""

FIVE_AXES = SHORT + "".join(
    f'\n[[axes]]\nphrases = ["{one} than", "{other} than"]\n'
    for one, other in [("older", "newer"), ("cheaper", "costlier"), ("heavier", "lighter")]
)


def saved(folder, content, name="mine.toml"):
    (folder / name).write_text(content, encoding="utf-8")
    return folder / name
