//! Formulas among Markdown: which are found, where they go, and how they stream.

use super::SettledLayout;
use super::tests::{rendered, texts, with_markdown};
use crate::text::Source;
use crate::theme::Theme;

#[test]
fn every_delimiter_is_typeset_in_any_markup() {
    for (text, shown) in [
        (r"$x^2$, $ y_1 $, \(\pi\), \( n \), $$a_0$$ and \[b^3\]", "x², y₁, π, n, a₀ and b³"),
        (r"$5$ or $2 + 2 = 4$ in $ABCD$, $4ac$, $[0, 1)$ or $n$?", "5 or 2 + 2 = 4 in ABCD, 4ac, [0, 1) or n?"),
        (r"H$_2$O at 5$^\circ$C, the $n$th, $\$5$", "H₂O at 5°C, the nth, $5"),
        (r"It costs $5, or $x$ times $10.", "It costs $5, or x times $10."),
        (r"**$a*b*c$** and 面积$S$是", "a ∗ b ∗ c and 面积S是"),
        (r"so \begin{pmatrix} a \\ b \end{pmatrix} too", "so (a; b) too"),
        (r"$\frac13 $, \( a x^2 + 2a xy \) and \[ 9 \]", "1/3, ax² + 2a xy and 9"),
        (r"### Step $$\frac{a}{b}$$", "Step a/b"),
        ("|a|b|\n|-|-|\n|$|x|$|$$\\frac{a}{b}$$|", "a   │ b\n────┼────\n|x| │ a/b"),
    ] {
        assert_eq!(rendered(text, 80), shown);
    }
}

#[test]
fn a_display_gets_rows_of_its_own() {
    let tall = "So\n\n   a\n  ───\n   b\n\nholds.";
    for text in [
        r"So $$\frac{a}{b}$$ holds.",
        "So\n$$\n\\frac{a}\n{b}\n$$\nholds.",
        "So\r\n\r\n\\[\r\n  \\frac{a}{b}  \r\n\\]\r\n\r\nholds.",
        "So\n\\begin{equation*}\n\\frac{a}{b}\n\\end{equation*}\nholds.",
        "So \\( \\begin{aligned}\n\\frac{a}{b}\n\\end{aligned} \\) holds.",
    ] {
        assert_eq!(rendered(text, 40), tall, "{text}");
    }
    assert_eq!(rendered("1. Add:\n   \\[\n   a\n   - b\n   \\]\n2. End", 40), "1. Add:\n     a − b\n2. End");
    assert_eq!(rendered(r"$$\frac{a}{b}$$, so", 40), "   a\n  ───,\n   b\n\nso");
    assert_eq!(rendered("$$x = 5$$ $$y = 6$$", 40), "  x = 5\n  y = 6");
    assert_eq!(rendered("> $$\n> a\n> = b\n> $$", 40), "│   a = b");
    assert_eq!(rendered(r"$$a + b + c + d + \frac{e}{f}$$", 14), "  a + b + c +\n  d + e/f");
}

#[test]
fn prices_variables_patterns_and_unknown_formulas_stay_as_written() {
    for text in [
        "$5 or $10, $5-$10, $5/$6 and $5–$.99",
        "from $5 to 10$",
        "5 $ + 10 $",
        "5$ or 10$",
        "US$5, A$7",
        "rated $, $$ or $$$",
        "rated $$-$$$",
        "(about $6) or 5$",
        "/tmp/f.$$ or /tmp/g.$$",
        "Luigi $$\nand Mario $$",
        "1. Luigi $$\n2. Mario $$",
        "echo $$ and then $$",
        "$HOME/$USER:$PATH",
        "PATH=$PATH:$(pwd)",
        "cp ${a}${b} $1$@",
        "$x=$_GET and $a.$_",
        "\"$a\",\"$\"",
        "run $ ls and then $ cd",
        "$PROJECT_DIR$ or $name$",
        r"s/\(ab\)/\1/ or \(a\|b\) or \([a-z]*\)",
        r"see \[1\] and \[optional\] \(or not\)",
        r"$\unknown{x}^2$ and $2^10$",
        "$$\n\\frac{a}{\n$$",
        "$$\na^2",
        "\\begin{itemize}\n\\item a\n\\end{itemize}",
    ] {
        assert_eq!(rendered(text, 80), text);
    }
    assert_eq!(rendered("`$x^2$`", 80), "$x^2$");
    assert!(rendered("```\n$$\nx^2\n$$\n```", 80).contains("│ $$\n│ x^2\n│ $$"));
}

#[test]
fn dollars_in_different_cells_of_a_table_make_no_formula() {
    for (row, cells) in [
        ("| $$ | Good | $$ |", ["$$", "Good", "$$"]),
        ("| $5 (a) | 6 | 7$ |", ["$5 (a)", "6", "7$"]),
        ("|$5|6|7$|", ["$5", "6", "7$"]),
        ("|$2|x|$|$P(A | B)$|$5|", ["2|x|", "P(A|B)", "$5"]),
        (r"| $P(A\|B)$ | $\|x\|_2$ | c |", [r"$P(A\|B)$", "‖x‖₂", "c"]),
    ] {
        let shown = rendered(&format!("| In $ (net) | Tax in $ | c |\n|-|-|-|\n{row}"), 80);
        let rows: Vec<Vec<&str>> = shown.lines().map(|line| line.split('│').map(str::trim).collect()).collect();
        assert_eq!([&rows[0], &rows[2]], [&["In $ (net)", "Tax in $", "c"], &cells]);
    }
}

#[test]
fn a_price_range_at_the_end_of_a_line_leaves_the_next_its_markup() {
    assert_eq!(rendered("- **Price:** $$\n- **Food:** Thai", 80), "• Price: $$\n• Food: Thai");
}

#[test]
fn each_cell_of_a_formula_stands_for_its_whole_source() {
    let formula = "$$\n\\frac{a}{b}\n$$";
    let rows = with_markdown(40, &Theme::default(), |markdown| markdown.render(&format!("So\n{formula}")));
    let sources: Vec<_> = rows[2..].iter().map(|row| row.spans.last().unwrap().source.clone()).collect();
    assert_eq!(sources, vec![Source::Symbol(3..3 + formula.len()); 3]);
}

/// Each frame is the finished look of all that has ended, followed by the source of the formula that has not.
#[test]
fn a_streaming_formula_shows_its_source_and_changes_once() {
    for (formula, typeset) in [
        (r"$a_1 + b^2$", "a₁ + b²"),
        (r"$$x^2$$", "x²"),
        (r"\(\frac{a}{b} \le c\)", "a/b ≤ c"),
        (r"$A = \begin{pmatrix} a \end{pmatrix} x$", "A = (a)x"),
        ("$a$b", "$a$b"),
    ] {
        let text = format!("So {formula}.");
        with_markdown(80, &Theme::default(), |markdown| {
            let mut stream = SettledLayout::default();
            for end in 1..=text.len() {
                let rows = markdown.render_streaming(&text[..end], &mut stream);
                let has_ended = end == text.len() || end + 1 == text.len() && formula.ends_with(')');
                let wanted = if has_ended { text[..end].replace(formula, typeset) } else { text[..end].to_owned() };
                assert_eq!(texts(rows.iter().map(|row| &**row)), [wanted.trim_end()]);
            }
        });
    }
}

#[test]
fn openers_that_never_close_lose_nothing() {
    for opener in [r"\( ", r"\[ ", r"\begin{cases} ", "$1 ", r"\$ $a"] {
        let text = opener.repeat(2000);
        assert_eq!(rendered(&text, 80).replace(['\n', ' '], ""), text.replace(' ', ""));
    }
}
