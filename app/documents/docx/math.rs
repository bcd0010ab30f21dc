//! Writes Word's equations as text.

use roxmltree::Node;

use super::{child, children, is_on, name, value};
use crate::documents::notation::{fraction, root, script};

pub fn linear(node: Node) -> String {
    let part = |tag| child(node, tag).map(linear).unwrap_or_default();
    let all = |tag| children(node, tag).map(linear).collect::<Vec<_>>();
    let scripts = || script('_', &part("sub")) + &script('^', &part("sup"));
    match name(node) {
        "t" => node.text().unwrap_or_default().to_owned(),
        "del" | "moveFrom" => String::new(),
        "f" if value(node, &["fPr", "type"]) == Some("noBar") => format!("{}; {}", part("num"), part("den")),
        "f" => fraction(&part("num"), &part("den")),
        "rad" if is_on(node, &["radPr", "degHide"]) => root("", &part("e")),
        "rad" => root(&part("deg"), &part("e")),
        "sSub" | "sSup" | "sSubSup" => part("e") + &scripts(),
        "sPre" => scripts() + &part("e"),
        "nary" => format!("{}{} {}", value(node, &["naryPr", "chr"]).unwrap_or("∫"), scripts(), part("e")),
        "limLow" => part("e") + &script('_', &part("lim")),
        "limUpp" => part("e") + &script('^', &part("lim")),
        "func" => format!("{} {}", part("fName"), part("e")),
        "acc" => part("e") + value(node, &["accPr", "chr"]).unwrap_or("\u{302}"),
        "bar" if value(node, &["barPr", "pos"]) == Some("top") => match part("e") {
            letter if letter.chars().count() == 1 => letter + "\u{305}",
            term => format!("overline({term})"),
        },
        "d" => {
            let sign = |tag, default| value(node, &["dPr", tag]).unwrap_or(default);
            format!("{}{}{}", sign("begChr", "("), all("e").join(sign("sepChr", "|")), sign("endChr", ")"))
        }
        "m" => all("mr").join("; "),
        "mr" => all("e").join(", "),
        "eqArr" => all("e").join("; ").replace('&', ""),
        "oMathPara" => all("oMath").join("\n"),
        _ => node.children().map(linear).collect(),
    }
}
