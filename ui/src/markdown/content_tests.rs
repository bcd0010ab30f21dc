//! Rendering may hide markup, and never content.

use ratatui::style::Modifier;

use super::code_blocks;
use super::properties::{check, is_within};
use super::tests::{rendered, with_markdown};
use crate::theme::Theme;

/// Text that models write, and that CommonMark would take in part for markup.
const AS_WRITTEN: &[&str] = &[
    "5*6*7",
    "a*b + c*d",
    "(a+b)*(c+d)*(e)",
    "长*宽*高",
    "x**2 + y**2",
    "(a)**2 - (b)**3",
    "2 * 3 * 4",
    "COUNT(*) or SUM(*)",
    "f(*, a) or g(*, b)",
    "'*' or '*'",
    "\"_\" or \"_\"",
    "src/*/tests/*",
    "**/a/**",
    "*test*.py",
    "*.*",
    "__main__.py",
    "__init__ or __del__",
    "snake_case_name",
    "1~2 or 3~4",
    r"D:\work\.cache",
    r"\\server\share\_old\*.txt",
    r"\d+\.\d+",
    r"\(\begin{tikzcd} a \\ b \end{tikzcd}\)",
    r"\{ n \}",
    r"\int f \,dx",
    r"$\norm x_2 = |a| *b* _c_$",
    r"$ \prob(A | B) *x* $",
    r"\[ [a](b.c) ~~\dd~~ \]",
    r"$$\aa^*_i <b> c_j^*$$",
    "$5 or $10",
    "&lt; &amp; &#65;",
    "table[0](x)",
    "[1](x)",
    "<std::vector>",
    "Vec<String>",
    "<brand>",
    "[1]: [2]",
];

#[test]
fn what_only_looks_like_markup_is_shown_as_written() {
    for text in AS_WRITTEN {
        assert_eq!(rendered(text, 80), *text);
    }
    for text in [
        "1999. first\n2005. second",
        "3) three\n2) two\n1) one",
        "007. Bond",
        "$$\na\n=\n- b\n+ c\n> d\n# e\n$$",
        "\\[\n\\xx \\\\\n* y\n\\]",
        "a\n=\nb",
        "*\n**\n***\n****",
        "* * * *\n* * *\n* *\n*",
        "#\n##\n###",
        "123\n+ 456\n-----\n579",
        "100\n- 45\n- 5",
        ">>> 1 + 1\n2",
        ">= 5\n>7",
        "make \\\nall",
        "*int *p* and **int **q**",
        r"grep 'a\|b' \| wc",
        "[2]: https://example.org/a \"Title\"",
    ] {
        assert_eq!(rendered(text, 80).replace("\n\n", "\n").replace("\n  ", "\n"), text);
    }
}

#[test]
fn an_item_after_a_tab_keeps_its_marker() {
    assert_eq!(rendered("- a\n\t+ b\n- c\n\n\t7. d", 80), "• a\n\n  + b\n• c\n\n  7. d");
}

#[test]
fn every_operator_is_shown_in_order_inside_any_markup() {
    let inline = ["{}", "**see {} here**", "*see {} here*", "~~see {} here~~", "`{}`", "[see {} here](http://a.b)"];
    let blocks = ["{}", "## so {}", "- so {}", "4. so {}", "> so {}", "| a | b |\n|-|-|\n| c | {} |", "```\n{}\n```"];
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let (mut text, mut wanted) = (String::new(), String::new());
        for _ in 0..3 {
            let pieces = [(); 2].map(|()| *random.choice(AS_WRITTEN).unwrap());
            let line = pieces.map(|piece| random.choice(inline).unwrap().replace("{}", piece)).join(" and ");
            text += &(random.choice(blocks).unwrap().replace("{}", &line) + "\n\n");
            wanted.extend(pieces);
        }
        let shown = rendered(&text, 400).replace('\n', " ");
        assert!(is_within(wanted.chars(), shown.chars()), "{text}is shown as\n{shown}");
        check(&[&[random.u8(..)], text.as_bytes()].concat());
    }
}

/// Renders `text`, and puts the parts that have `modifier` in brackets.
fn marked(text: &str, modifier: Modifier) -> String {
    let rows = with_markdown(80, &Theme::default(), |markdown| markdown.render(text));
    let spans = rows.iter().flat_map(|row| &row.spans[1..]);
    let marked = spans
        .map(|it| if it.style.add_modifier.contains(modifier) { format!("⟦{}⟧", it.text) } else { it.text.clone() });
    marked.collect::<String>().replace("⟧⟦", "")
}

#[test]
fn real_emphasis_and_links_lose_their_markup() {
    for (text, shown) in [
        ("**Note:** a (**b**), **R**andom, __two words__", "⟦Note:⟧ a (⟦b⟧), ⟦R⟧andom, ⟦two words⟧"),
        ("**$x_1$** is ***both***: **5*6*7** or **`a`**/**b**", "⟦x₁⟧ is ⟦both⟧: ⟦5*6*7⟧ or ⟦a⟧/⟦b⟧"),
        ("**int *p**, **char* s** and **A* search**", "⟦int *p⟧, ⟦char* s⟧ and ⟦A* search⟧"),
        ("*args is **one *of* two** or **a *b*** and **c**", "*args is ⟦one of two⟧ or ⟦a b⟧ and ⟦c⟧"),
        ("**$5** or **$10**", "⟦$5⟧ or ⟦$10⟧"),
        ("**重要：**这是**“引用”**的**1.**", "⟦重要：⟧这是⟦“引用”⟧的⟦1.⟧"),
        ("**50%**입니다, **「語」**を", "⟦50%⟧입니다, ⟦「語」⟧を"),
    ] {
        assert_eq!(marked(text, Modifier::BOLD), shown);
    }
    assert_eq!(marked("*one*, _two_ and \"*three more*\".", Modifier::ITALIC), "⟦one⟧, ⟦two⟧ and \"⟦three more⟧\".");
    assert_eq!(marked("~~old~~ new", Modifier::CROSSED_OUT), "⟦old⟧ new");
    let links = "[a](http://a.b?c&d \"Title\") <http://c.d> [e.f](e.f)";
    assert_eq!(marked(links, Modifier::UNDERLINED), "⟦a⟧ (http://a.b?c&d \"Title\") ⟦http://c.d⟧ ⟦e.f⟧");
}

#[test]
fn a_table_keeps_every_cell() {
    let last_row =
        |row: &str| rendered(&format!("| Price ($) | Tax ($) |\n|-|-|\n{row}"), 80).lines().nth(2).unwrap().to_owned();
    assert_eq!(last_row("| `a | b` | c |"), "a | b     │ c");
    assert_eq!(last_row(r"| `a \| b` | c \| d |"), "a | b     │ c | d");
    assert_eq!(last_row("| $|x|$ | $5<br>$6 |"), "|x|       │ $5 $6");
    assert_eq!(last_row("| $5 | $6 | c | d |"), "$5        │ $6 | c | d");
    let name = "long ".repeat(40) + "end";
    assert!(
        rendered(&format!("|{name}|b|\n|-|-|\n|a very long cell indeed|and another long one|"), 20).contains("end")
    );
}

#[test]
fn a_fence_keeps_its_words_and_code_its_signs() {
    let text = "```Python title=\"a.py\"\n>>> a = \"\\n\" & $b$\n=\n```";
    assert!(rendered(text, 60).starts_with("╭ Python title=\"a.py\" "));
    assert!(rendered(text, 16).contains("Python\n│ title=\"a.py\""));
    assert_eq!(
        code_blocks(text).into_iter().map(|block| block.text).collect::<Vec<_>>(),
        [">>> a = \"\\n\" & $b$\n=\n"]
    );
}
