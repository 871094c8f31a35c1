"""Made-up web pages in four languages, with what a crawl brings: menus, spam, mirrors and a leaked test question."""

import random
from collections.abc import Iterator
from html import escape

# A sentence takes one phrase from each of its language's lines.
PHRASES = {
    "en": (
        "At dawn|Last winter|Before the rain|After lunch|That evening|In spring|On Monday|Soon afterwards|Now and then",
        "the old|a young|the careful|a tired|our cheerful|the quiet|that patient|a clever|the busy|an honest",
        "miller|baker|farmer|weaver|sailor|teacher|potter|doctor|gardener|carpenter|painter|fisherman",
        "carried|sold|counted|washed|borrowed|painted|found|weighed|repaired|bought|stacked|ordered",
        "some|a few|all of the|most of his|several|half of the|many|two dozen",
        "baskets|wheels|ropes|barrels|stones|lamps|boats|ladders|boxes|tools|chairs|blankets",
        "near the|behind the|beside the|on the way to the|in front of the|with a friend at the|and went to the",
        "river.|market.|bridge.|harbour.|orchard.|village.|station.|garden.|forest.|school.|chapel.|tower.",
    ),
    "de": (
        "Am Morgen|Im Winter|Vor dem Regen|Nach der Arbeit|An diesem Abend|Im Frühling|Am Montag|Bald darauf|Dann",
        "trug|verkaufte|zählte|wusch|holte|bemalte|fand|wog|flickte|kaufte|stapelte|bestellte",
        "der alte|ein junger|der fleißige|ein müder|unser fröhlicher|der stille|ein kluger|der ehrliche",
        "Müller|Bäcker|Bauer|Weber|Seemann|Lehrer|Töpfer|Arzt|Gärtner|Schreiner|Maler|Fischer",
        "einige|die letzten|alle|seine|mehrere|auch die|viele|zwei Dutzend",
        "Körbe|Räder|Seile|Fässer|Steine|Lampen|Boote|Leitern|Kisten|Werkzeuge|Stühle|Decken",
        "hinter dem|neben dem|vor dem|auf dem Weg zum|mit einem Freund am|und ging zum|nicht weit von dem",
        "Fluss.|Markt.|Steg.|Hafen.|Acker.|Dorf.|Bahnhof.|Garten.|Wald.|Rathaus.|Brunnen.|Turm.",
    ),
    "es": (
        "Al amanecer|En invierno|Antes de la lluvia|Después de comer|Esa tarde|En primavera|El lunes|Poco después",
        "el viejo|un joven|el buen|nuestro querido|el nuevo|un pobre|otro|aquel famoso",
        "molinero|panadero|granjero|tejedor|marinero|maestro|alfarero|médico|jardinero|carpintero|pintor|pescador",
        "llevó|vendió|contó|lavó|pidió|pintó|encontró|pesó|arregló|compró|apiló|encargó",
        "unas|las últimas|todas las|sus|varias|la mitad de las|muchas|dos docenas de",
        "cestas|ruedas|cuerdas|botellas|piedras|lámparas|barcas|escaleras|cajas|herramientas|sillas|mantas",
        "cerca del|detrás del|junto al|en el camino del|delante del|con un amigo en el|y se fue al",
        "río.|mercado.|puente.|puerto.|huerto.|pueblo.|molino.|jardín.|bosque.|colegio.|pozo.|castillo.",
    ),
    "zh": (
        "天刚亮，|去年冬天，|下雨之前，|午饭以后，|那天晚上，|到了春天，|星期一，|没过多久，|有时候，",
        "年老的|年轻的|细心的|疲倦的|快乐的|安静的|耐心的|聪明的|忙碌的|老实的",
        "磨坊主|面包师|农民|织工|水手|老师|陶匠|医生|园丁|木匠|画家|渔夫",
        "在河边|在市场上|在桥下|在港口|在果园里|在村口|在车站|在花园里|在树林里|在学校门前",
        "和朋友一起|独自|认真地|很快就|又一次|终于|悄悄地",
        "搬走了|卖掉了|数了数|洗净了|借来了|漆好了|找到了|称了称|修好了|买下了",
        "一些|所有的|他的|几个|一半的|许多|最后的",
        "篮子。|轮子。|绳子。|木桶。|石头。|灯笼。|小船。|梯子。|箱子。|工具。|椅子。|毯子。",
    ),
}
SITES = {
    "town.example": ("en", 400),
    "dorf.example": ("de", 200),
    "pueblo.example": ("es", 60),
    "cun.example": ("zh", 140),
}
MENU = "".join(f'<li><a href="/{name}">{name}</a></li>' for name in ("Home", "News", "Events", "Contact"))


def paragraphs(rng: random.Random, language: str, most: int = 6) -> list[str]:
    space = "" if language == "zh" else " "

    def sentence() -> str:
        return space.join(rng.choice(line.split("|")) for line in PHRASES[language])

    return [space.join(sentence() for _ in range(rng.randint(3, 5))) for _ in range(rng.randint(min(2, most), most))]


def page(body: list[str]) -> str:
    article = "".join(f"<p>{escape(paragraph)}</p>" for paragraph in body)
    return f"<!doctype html><html><body><nav><ul>{MENU}</ul></nav><article>{article}</article></body></html>"


def pages(test_question: str) -> Iterator[tuple[str, str]]:
    """Yields each page's address and HTML."""
    rng = random.Random(0)
    for site, (language, count) in SITES.items():
        for number in range(count):
            body = paragraphs(rng, language, 1 if number % 20 == 1 else 6)
            if language == "en" and number % 40 == 0:
                body.append(f"Write to the editor at desk{number}@{site} if you have a story to tell.")
            yield f"https://{site}/{number}", page(body)
            if number % 40 == 2:
                yield f"https://mirror.example/{site}/{number}", page(body)
    for number in range(30):
        yield f"https://www{number % 3}.casino.example/{number}", page(paragraphs(rng, "en"))
    for number in range(10):
        (spam,) = paragraphs(rng, "en" if number % 2 else "zh", 1)
        yield f"https://shop.example/{number}", page([spam] * 8)
    yield "https://homework.example/0", page([*paragraphs(rng, "en"), test_question])
