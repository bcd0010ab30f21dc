use ratatui::style::Color;

use super::*;
use crate::text::{MARGIN, READABLE_WIDTH};
use crate::theme::Theme;
use crate::{ColorDepth, Themes};

pub(super) fn texts<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<String> {
    let text =
        |row: &Row| row.spans.iter().map(|span| span.text.as_str()).collect::<String>()[MARGIN..].trim_end().to_owned();
    rows.into_iter().map(text).collect()
}

/// `width` is that of the text, without the margin.
pub(super) fn with_markdown<T>(width: usize, theme: &Theme, render: impl FnOnce(&mut Markdown) -> T) -> T {
    render(&mut Markdown {
        theme,
        highlighter: &mut Highlighter::default(),
        width: width + MARGIN,
        offset: 0,
        copy_labels: true,
    })
}

pub(super) fn rendered(text: &str, width: usize) -> String {
    texts(with_markdown(width, &Theme::default(), |markdown| markdown.render(text)).iter().map(|row| &**row)).join("\n")
}

#[test]
fn blocks_nest() {
    let text = "# Title\n1. first item that wraps\n   - inner\n2. [x] a [link](http://a.b)\n\n> quoted\n>\n> twice\n\n---\nend";
    let expected = "Title\n━━━━━\n\n1. first item that\n   wraps\n   ◦ inner\n2. ☑ a link\n   (http://a.b)\n\n│ quoted\n│\n│ twice\n\n\
                    ────────────────────\n\nend";
    assert_eq!(rendered(text, 20), expected);
}

#[test]
fn prose_keeps_a_readable_width_and_code_takes_what_it_needs() {
    let widest = |text: &str| rendered(text, 198).lines().map(|line| line.chars().count()).max().unwrap() + MARGIN;
    assert_eq!(widest(&"ab ".repeat(200)), READABLE_WIDTH);
    assert_eq!(widest(&format!("> - {}", "a".repeat(400))), READABLE_WIDTH);
    assert_eq!(widest("```\nshort\n```"), READABLE_WIDTH - 1);
    let long = "a".repeat(150);
    assert!(rendered(&format!("```\n{long}\n```"), 198).contains(&long));
    assert!(rendered(&format!("|a|b|\n|-|-|\n|{long}|c|"), 198).contains(&long));
}

#[test]
fn a_code_block_is_framed_or_tinted_and_marks_its_wrapped_lines() {
    let code = "```sh\necho one two three four five\nls\n```\nafter";
    assert_eq!(rendered(code, 22), "╭ sh     /copy code 1\n│ echo one two three\n↳ four five\n│ ls\n╰\n\nafter");

    let mut themes = Themes::default();
    themes.add("test", "test.toml", "surface = \"blue\"");
    let rows = with_markdown(22, &themes.at_depth("test", ColorDepth::Rgb), |markdown| markdown.render(code));
    let tinted =
        |row: &Rc<Row>| row.spans.iter().filter(|it| it.style.bg == Some(Color::Blue)).map(|it| it.width()).sum();
    assert_eq!(rows.iter().map(tinted).collect::<Vec<usize>>(), [22, 22, 22, 22, 22, 0, 0]);
}

#[test]
fn heading_levels_differ_without_colour() {
    let look = |level: usize| {
        let rows = with_markdown(40, &Theme::default(), |markdown| markdown.render(&("#".repeat(level) + " Title")));
        (texts(rows.iter().map(|row| &**row)), rows[0].spans[1].style)
    };
    assert_eq!((1..=6).map(look).collect::<std::collections::HashSet<_>>().len(), 6);
}

#[test]
fn tasks_and_footnotes_have_marks_of_their_own() {
    assert_eq!(rendered("- [x] done\n- [ ] open and long\n- plain", 14), "☑ done\n☐ open and\n  long\n• plain");
    assert_eq!(rendered("**So.**[^1][^12] *It*[^note] is[^3]", 40), "So.[¹][¹²] It[^note] is[³]");
    let notes = "Text\n[^1]: A note that has to wrap\n\n    More\n[^b]: Other";
    assert_eq!(rendered(notes, 20), "Text\n\n[¹] A note that has\n    to wrap\n\n    More\n\n[^b] Other");
    assert_eq!(rendered("Match a[^1]+ or /[^2]/, [^0-9] and `a[^1]`", 60), "Match a[^1]+ or /[^2]/, [^0-9] and a[^1]");
}

#[test]
fn a_table_is_a_grid_until_it_is_too_wide() {
    let table = "| Name | Count |\n|--|--:|\n| a very long name indeed | 7 |\n| 漢 | 1234567890123 |";
    let grid = "Name                    │         Count\n────────────────────────┼──────────────\n\
                a very long name indeed │             7\n漢                      │ 1234567890123";
    assert_eq!(rendered(table, 40), grid);
    assert_eq!(
        rendered(table, 29),
        "• Name: a very long name\n  indeed\n  Count: 7\n• Name: 漢\n  Count: 1234567890123"
    );
}

#[test]
fn a_listed_table_keeps_the_source_of_a_formula_in_its_head() {
    properties::check(b"\x14|$\\alpha$ and more words|b|\n|-|-|\n|a very long cell indeed|and another long one|");
}

#[test]
fn code_is_highlighted_by_role() {
    let mut themes = Themes::default();
    themes.add("test", "test.toml", "keyword = \"red\"\nstring = \"green\"");
    let theme = themes.at_depth("test", ColorDepth::Rgb);
    let rows = with_markdown(40, &theme, |markdown| {
        let code = "```py\nreturn '''a\nreturn'''\n```";
        markdown.render(code);
        let done = markdown.highlighter.take_job().unwrap().run();
        markdown.highlighter.finish(done);
        markdown.render(code)
    });
    let color = |row: usize| rows[row].spans.iter().find(|span| span.text == "return").unwrap().style.fg;
    assert_eq!((color(1), color(2)), (Some(Color::Red), Some(Color::Green)));
}

#[test]
fn streamed_text_looks_like_the_whole() {
    let blocks = [
        "A paragraph with **bold** words",
        "# Heading",
        "- one\n- two\n  - deep",
        "1. one\n\n2. two",
        "> quote\nlazy",
        "```\ncode\n\nmore\n```",
        "| a | b |\n|---|---|\n| 1 | 漢 |",
        "Title\n===",
        "***",
        "    indented",
        "<div>\nhtml",
        "A <!-- comment\nof two lines -->",
        "See [this].",
        "[this]: http://a.b",
        "$$\na\n=\n- b\n$$",
        "# Sum $$",
        "\\[\n\\frac{a}{b}\n\\] or $x^2$",
        "\\begin{align}\na &= b \\\\\n&= c\n\\end{align}",
        "12\n+ 3\n----",
        "A claim[^1].",
        "[^1]: A note\n\n    in two parts",
        "- [x] done",
    ];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut block = || [random.choice(blocks).unwrap(), random.choice(["\n", "\n\n"]).unwrap()].concat();
        let text: String = std::iter::repeat_with(&mut block).take(6).collect();
        properties::check(&[&[random.u8(..)], text.as_bytes()].concat());
    }
}

#[test]
fn any_mix_of_markers_is_laid_out_within_its_width() {
    let pieces = "$,$$,\\frac12,x^2,\\begin{cases},\\end{cases},\\[,\\],\\,*,_,~~,~~~,=,+ ,7,：,](a.b),<a://b>,![,[x] ,[^1],[^1]: ,[^,word ,\n,\n\n,\r,```,**,`,- ,1. ,> ,# ,---,|,|-|\n,[a],: ,(b),<b>,&#27;,    ,\t,\x1b,漢,👍🏽,\u{301}";
    let (pieces, mut random) = (pieces.split(',').collect::<Vec<_>>(), fastrand::Rng::with_seed(1));
    for _ in 0..3000 {
        let text: String = (0..24).map(|_| *random.choice(&pieces).unwrap()).collect();
        properties::check(&[&[random.u8(..)], text.as_bytes()].concat());
    }
}

#[test]
fn deep_nesting_keeps_its_text_and_stops_indenting() {
    for marker in ["> ", "- ", "1. "] {
        let shown = rendered(&[marker.repeat(3000), "word\n".repeat(3000)].concat(), 40);
        assert_eq!(shown.matches("word").count(), 3000);
        assert!(shown.lines().all(|line| line.chars().count() <= 40));
    }
}

#[test]
fn a_long_head_is_not_repeated_whole_for_each_record() {
    let table = format!(
        "|{}|b|\n|-|-|\n{}",
        "name ".repeat(2000),
        "|a very long cell indeed|and another long one|\n".repeat(100)
    );
    assert!(rendered(&table, 20).len() < 3 * table.len());
}
