"""A page about a mill, and a site's menu, in several languages. A model wrote them for these tests."""

_PAGES = {
    "en": (
        "The old mill stands on the edge of the village, where the river is narrow and runs fast.",
        "Every autumn the farmers bring their grain, and wait in the yard until the flour is ready.",
        "Last year a storm broke the wheel. It took three carpenters a whole month to build another.",
        "Children now come from the school to see how bread was made. Most of them like the noise best.",
    ),
    "de": (
        "Die alte Mühle steht am Rand des Dorfes, wo der Fluss schmal ist und schnell fließt.",
        "In jedem Herbst bringen die Bauern ihr Korn und warten im Hof, bis das Mehl fertig ist.",
        "Im letzten Jahr zerbrach ein Sturm das Rad. Drei Zimmerleute bauten in einem Monat ein neues.",
        "Heute kommen Kinder von der Schule, um zu sehen, wie man früher Brot machte. Den Lärm mögen sie am liebsten.",
    ),
    "fr": (
        "Le vieux moulin se trouve au bord du village, là où la rivière est étroite et coule vite.",
        "Chaque automne les paysans apportent leur blé et attendent dans la cour que la farine soit prête.",
        "L'an dernier une tempête a cassé la roue. Trois charpentiers ont mis un mois à en construire une autre.",
        "Les enfants de l'école viennent voir comment on faisait le pain. Ils aiment surtout le bruit des meules.",
    ),
    "ru": (
        "Старая мельница стоит на краю деревни, где река становится узкой и течёт очень быстро.",
        "Каждую осень крестьяне привозят сюда зерно и ждут во дворе, пока мука не будет готова.",
        "В прошлом году буря сломала колесо. Три плотника целый месяц строили новое из крепкого дуба.",
        "Теперь дети приходят из школы посмотреть, как раньше делали хлеб. Больше всего им нравится шум.",
    ),
    "sr": (
        "Стари млин стоји на крају села, тамо где је река уска и где вода тече веома брзо.",
        "Сваке јесени сељаци доносе своје жито и чекају у дворишту док брашно не буде готово.",
        "Прошле године олуја је сломила точак. Три тесара су цео месец правила нови од храста.",
        "Деца сада долазе из школе да виде како се некада правио хлеб. Највише им се свиђа бука.",
    ),
    "sr-Latn": (
        "Stari mlin stoji na kraju sela, tamo gde je reka uska i gde voda teče veoma brzo.",
        "Svake jeseni seljaci donose svoje žito i čekaju u dvorištu dok brašno ne bude gotovo.",
        "Prošle godine oluja je slomila točak. Tri tesara su ceo mesec pravila novi od hrasta.",
        "Deca sada dolaze iz škole da vide kako se nekada pravio hleb. Najviše im se sviđa buka.",
    ),
    "he": (
        "הטחנה הישנה עומדת בקצה של הכפר, במקום שבו הנהר צר והמים זורמים מהר מאוד.",
        "בכל סתיו האיכרים מביאים את התבואה שלהם ומחכים בחצר עד שהקמח יהיה מוכן.",
        "בשנה שעברה סערה שברה את הגלגל. שלושה נגרים עבדו חודש שלם על גלגל חדש מעץ אלון.",
        "היום גם ילדים באים מבית הספר כדי לראות איך עשו פעם לחם. רובם אוהבים בעיקר את הרעש.",
    ),
    "hi": (
        "पुरानी चक्की गाँव के किनारे पर है, जहाँ नदी संकरी है और पानी बहुत तेज़ बहता है।",
        "हर साल किसान अपना अनाज लाते हैं और आटा तैयार होने तक आँगन में इंतज़ार करते हैं।",
        "पिछले साल एक तूफ़ान ने पहिया तोड़ दिया। तीन बढ़इयों को नया पहिया बनाने में पूरा महीना लगा।",
        "अब बच्चे स्कूल से यह देखने आते हैं कि पहले रोटी कैसे बनती थी। उन्हें इसका शोर सबसे अच्छा लगता है।",
    ),
    "zh": (
        "那座老磨坊在村子的边上，那里的河道很窄，水流得特别快。",
        "每年秋天，农民们都把粮食运到这里，然后在院子里等着面粉磨好。",
        "去年一场暴风雨打坏了水车。三个木匠花了整整一个月，才做出一个新的。",
        "现在孩子们常从学校过来，看看从前的人是怎样做面包的。他们最喜欢机器发出的响声。",
    ),
    "ja": (
        "古い水車小屋は村のはずれにあり、そこでは川が細くなって流れがとても速い。",
        "毎年秋になると農家の人たちが麦を運んできて、粉ができるまで庭で待っている。",
        "去年は嵐で水車が壊れた。三人の大工が一か月かけて新しいものを作った。",
        "今では子どもたちが学校から見学に来る。みんな石臼の回る音がいちばん好きだという。",
    ),
    "ko": (
        "오래된 방앗간은 마을 끝에 있는데, 그곳은 강이 좁고 물이 아주 빠르게 흐른다.",
        "해마다 가을이 되면 농부들이 곡식을 가져와서 가루가 나올 때까지 마당에서 기다린다.",
        "작년에는 폭풍으로 바퀴가 부서졌다. 목수 세 명이 한 달 동안 새 바퀴를 만들었다.",
        "요즘은 아이들이 학교에서 구경을 하러 온다. 대부분 맷돌이 도는 소리를 가장 좋아한다.",
    ),
    "th": (
        "โรงสีเก่าตั้งอยู่ที่ท้ายหมู่บ้าน ซึ่งเป็นบริเวณที่แม่น้ำแคบและมีน้ำไหลเชี่ยวมากตลอดทั้งปี",
        "ทุกปีหลังการเก็บเกี่ยว ชาวนาจะนำข้าวของตนมาที่นี่ และนั่งรอในลานจนกว่าจะสีเสร็จเรียบร้อย",
        "เมื่อปีที่แล้วพายุได้พัดกังหันน้ำจนพัง ช่างไม้สามคนต้องใช้เวลาหนึ่งเดือนเต็มในการสร้างอันใหม่",
        "ปัจจุบันเด็กนักเรียนมักมาดูว่าคนสมัยก่อนทำอาหารกันอย่างไร ส่วนใหญ่ชอบเสียงของเครื่องจักรมากที่สุด",
    ),
}
TEXTS = {name: "\n".join(lines) for name, lines in _PAGES.items()}
MENUS = {
    "en": "Home\nAll the latest news\nAbout us\nForgot your password?\nWork with our team\nContact",
    "de": "Startseite | Nachrichten | Über uns | Kontakt | Impressum",
    "zh": "首页\n新闻中心\n产品与服务\n关于我们\n联系我们",
    "th": "หน้าแรก\nข่าวสารและกิจกรรม\nสินค้าของเรา\nเกี่ยวกับเรา\nติดต่อเรา",
}
