"""The names of languages, and their function words."""

_NAMES = """
    ar arabic, bg bulgarian, ca catalan, cs czech, cy welsh, da danish, de german, el greek, en english, eo esperanto,
    es spanish, et estonian, eu basque, fa persian, fi finnish, fr french, ga irish, gd gaelic, gl galician, gv manx,
    he hebrew, hi hindi, hu hungarian, hy armenian, id indonesian, is icelandic, it italian, ka georgian, la latin,
    lb luxembourgish, lt lithuanian, lv latvian, mk macedonian, ms malay, ne nepali, nl dutch, nn nynorsk,
    no norwegian, pl polish, pt portuguese, ro romanian, ru russian, sk slovak, sl slovenian, sq albanian, sr serbian,
    st sesotho, sv swedish, sw swahili, ta tamil, tl tagalog, tr turkish, uk ukrainian, yi yiddish, zh chinese
"""
LANGUAGE_CODES = {name: code for code, name in map(str.split, _NAMES.split(","))}

# Articles, pronouns, prepositions, conjunctions and auxiliaries, less those that are also common nouns or names.
# Contractions are listed as the tokens that they split into. For tokenizers that keep apostrophes, English ones are
# listed whole too, unless that would add a token to the list, as "won't" would add "won".
STOP_WORDS = {
    "english": """
        a about above after again against all also although am among an and another any are aren as at be because
        been before being below between both but by can cannot could couldn did didn do does doesn doing don during
        each either for from had hadn has hasn have haven having he her here hers herself him himself his how however
        i if in into is isn it its itself just ll m may me might more most much must mustn my myself neither no nor not
        of off on once only onto or other our ours ourselves out over re s shall she should shouldn since so some such
        t than that the their theirs them themselves then there therefore these they this those though through thus to
        too toward towards under unless until up upon us ve very via was wasn we were weren what when where whereas
        whether which while who whom whose why will with within without would wouldn yet you your yours yourself
        yourselves
        aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mustn't shouldn't wasn't weren't wouldn't
        i'm he's here's how's it's she's that's there's what's when's where's who's why's they're we're who're you're
        could've i've might've must've should've they've we've who've would've you've
        he'll i'll it'll she'll that'll there'll they'll we'll who'll you'll
    """,
    "german": """
        aber alle allem allen aller alles als also am an auch auf aus bei beim bin bis bist da damit dann das dass daß
        dein deine dem den denn der deren des dessen dich die dies diese diesem diesen dieser dieses dir doch dort du
        durch ein eine einem einen einer eines er es euch euer für gegen habe haben hast hat hatte hatten hier ich ihm
        ihn ihnen ihr ihre ihrem ihren ihrer im in ins ist jede jedem jeden jeder jedes kann kein keine können man mein
        meine mich mir mit muss nach nicht noch nur ob oder ohne schon sehr sein seine seinem seinen seiner sich sie
        sind so soll sondern um und uns unser unter vom von vor war waren was weil welche wenn wer werden wie wir wird
        wo worden wurde wurden während zu zum zur zwischen über
    """,
    "french": """
        a ai au aussi aux avaient avait avec avez avoir avons c ce ceci cela celle celles celui ces cet cette ceux chez
        comme d dans de depuis des donc dont du elle elles en entre es est et eux il ils j je l la le les leur leurs lui
        m ma mais me mes moi mon même n ne ni nos notre nous on ont ou où par parce pas plus pour qu quand que quel
        quelle qui quoi s sa sans se sera ses si soit sommes son sont sous suis sur t ta te tes toi ton tous tout toute
        toutes très tu un une vers vos votre vous y à étaient était êtes être
    """,
    "spanish": """
        a al ante aquel aquella aunque cada como con contra cual cuando cuál cómo de del desde donde durante dónde e el
        ella ellas ellos en entre era eran eres es esa esas ese eso esos esta estaba estar estas este esto estos está
        están fue fueron ha haber había han has hasta hay he hemos la las le les lo los me mi mis muy más mí ni no nos
        nosotros nuestra nuestro o os otra otro para pero por porque que quien quién qué se sea según ser si sido sin
        sobre somos son soy su sus también te ti toda todas todo todos tu tus tú u un una unas uno unos usted y ya yo él
    """,
    "portuguese": """
        a ao aos aquela aquele aquilo as até com como da das de dela dele deles desde do dos e ela elas ele eles em
        entre era eram essa esse esta este está estão eu foi foram há isso isto já lhe lhes mais mas me meu minha muito
        na nas nem no nos nossa nosso num numa não nós o onde os ou para pela pelas pelo pelos por porque qual quando
        que quem se seja sem ser será seu seus sido sobre sou sua suas são também te tem ter teu tinha toda todas todo
        todos tu tua têm um uma umas uns você vocês à às é
    """,
    "italian": """
        a abbiamo ad agli ai al all alla alle allo anche avere aveva c che chi ci come con cui d da dai dal dall dalla
        dalle degli dei del dell della delle dello di dove e ed era erano essere fra fu gli ha hai hanno ho i il in io l
        la le lei li lo loro lui ma me mi mia mio molto ne negli nei nel nell nella nelle noi non nostro o ogni per
        perché più quale quando quella quello questa queste questi questo se senza si sia siamo sono su sua sue sui sul
        sull sulla suo suoi te ti tra tu tua tuo tutti tutto un una uno vi voi è
    """,
    "dutch": """
        aan al alle als ben bent bij daar dan dat de deze die dit door dus een en er geen geweest haar had hadden heb
        hebben hebt heeft hem hen het hier hij hoe hun ik in is je jij jou jouw jullie kan kunnen maar me men met mij
        mijn moet na naar niet nog of om omdat onder ons onze ook op over te tegen toen tot tussen u uit uw van voor
        waar want waren was wat we welke werd werden wie wij worden wordt zal ze zich zij zijn zo zonder zou zullen
    """,
    "swedish": """
        alla allt att av blev bli blir de dem den denna deras dess dessa det detta dig din du där efter eller en er ett
        från för genom ha hade han hans har henne hennes hon honom hur här i inom inte jag kan man med mellan men mig
        min mot mycket ni någon något när och också om oss på sig sin sina sitt ska skulle som så till under utan vad
        var vara varit vem vi vid vilka vilken vår än är över
    """,
    "danish": """
        af alle at blev blive bliver da de dem den denne der deres det dette dig din disse du efter eller en end er et
        for fra ham han hans har havde have hende hendes her hos hun hvad hvem hvis hvor i ikke jeg kan man med mellem
        men mig min mod når og også om os over på sig sin sine skal som så til uden under var ved vi vil vores være
        været
    """,
    "norwegian": """
        alle at av ble bli blir da de deg dem den denne der dere deres det dette din disse du eller en enn er et etter
        for fra ha hadde ham han hans har henne hennes her hos hun hva hvem hvis hvor i ikke jeg kan man med meg mellom
        men min mot når og også om oss over på seg sin sine skal som så til under uten var ved vi vil vår være vært å
    """,
    "finnish": """
        ei eivät emme en et ette että he heidän hän hänen ja joka jos jotka kanssa koska kuin kuka kun me meidän mikä
        minun minä mitä mukaan mutta myös ne niiden niin nuo nämä ole olemme olen olet oli olisi olivat olla ollut on
        ovat se sekä sen siitä sinun sinä sitä tai te teidän tuo tämä tämän vaan vai vaikka
    """,
    "polish": """
        a aby albo ale ani bez bo by być był była było były będzie co czy dla do gdy gdzie go i ich im ja jak jako je
        jego jej jest jestem jeśli już kto która które który których lub mi mnie mu my na nad nas nie niż o od on ona
        one oni ono oraz po pod przed przez przy się są ta tak także te tego tej ten też to ty tych tym u w we wy z za
        ze że żeby
    """,
    "russian": """
        а без будет бы был была были было быть в вам вас ваш весь во вот все всех всё вы где да для до его ее ей ему
        если есть еще ещё её же за и из или им их к как ко когда которая которые который кто ли либо между меня мне мой
        мы на над нам нас наш не него нет ни них но о об он она они оно от перед по под после при про с свой себе себя
        со та так также там те тебе тебя тем то того тоже только том тот ты у уже чем через что чтобы эта эти этих это
        этого этой этом этот я
    """,
    "ukrainian": """
        а або але б без би буде був була були було бути в вам вас вже ви вона вони воно все всі від він де для до ж же
        з за зі й його йому коли мене мені ми мій між на над нам нас наш не ні по при про під після себе та так також ти
        то той у хто це цей цього ця ці через чи що щоб я як яка який якщо які є і із їй їх її
    """,
    "turkish": """
        ama ancak bana ben beni benim bir biz bize bizim bu buna bunlar bunu bunun da daha de değil diye en fakat gibi
        göre hangi hem hep her hiç ile ise için kadar ki kim mi mu mü mı nasıl ne o olan olarak ona onlar onu onun sana
        sen seni senin siz sizin sonra ve veya ya çok çünkü önce şu
    """,
    "indonesian": """
        ada adalah agar akan aku anda antara apa atas atau bagi bahwa belum bukan dalam dan dari dengan di dia hanya ia
        ini itu jika juga kami kamu karena ke kepada kita lebih maka mereka namun oleh pada para pun saja sangat saya
        sebagai sebuah sedang serta setiap siapa suatu sudah tanpa telah tentang terhadap tersebut tetapi tidak untuk
        yang
    """,
    "arabic": """
        أن أنا أنت أنه أو أي إذا إلا إلى إن التي الذي الذين بعد بل به بها بين تلك ثم حتى ذلك على عليه عن عند غير في فيه
        فيها قبل قد كان كانت كل كما لا لكن لم لن له لها لو ليس ما مع من منذ منه نحن هذا هذه هل هم هو هي و يكون
    """,
    "hindi": """
        अपना अपनी अपने आप इन इस इसके उन उनके उस उसके एक और कि किसी की कुछ के का को कोई क्या जब जिस जो तक तथा तुम तो था थी थे
        द्वारा नहीं ने पर भी में मैं यदि यह या ये लिए लेकिन वह वे से हम ही हूँ है हैं हो
    """,
    "chinese": """
        也 了 他们 以及 但是 你们 吗 吧 呢 和 啊 因为 她们 如果 它们 我们 或者 所以 是 的 而且 这 这个 这些 那 那个 那些
    """,
}
