//! The values of the keyword `format`, as patterns and bounds.
//!
//! llguidance's own patterns allow February 29 in every year and a leap second in every minute, and they cannot be
//! applied to the bare strings of some call formats.

/// The longest `hostname`.
pub const HOSTNAME_LENGTH: u64 = 253;

/// The pattern of a string format. It may leave out rare spellings, but allows no invalid one.
pub fn pattern(format: &str) -> Option<String> {
    let year = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let by_four = "(?:0[48]|[2468][048]|[13579][26])";
    let day = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)";
    let date = format!("(?:{year}-{day}|(?:[0-9]{{2}}{by_four}|{by_four}00)-02-29)");
    let clock = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
    let time = format!(r"{clock}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{clock})");
    let label = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let pattern = match format {
        "date" => date,
        "time" => time,
        "date-time" => format!("{date}T{time}"),
        "duration" => {
            let time = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)";
            format!("P(?:(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{time})?|{time}|[0-9]+W)")
        }
        "email" => {
            let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]{1,64}";
            // A string cannot be closed before its `@`, so a model that loops there has to be led to one.
            format!(r"{atom}(?:\.{atom}){{0,7}}@{label}(?:\.{label}){{1,7}}")
        }
        "hostname" => format!(r"{label}(?:\.{label})*"),
        "ipv4" => {
            let byte = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
            format!(r"{byte}(?:\.{byte}){{3}}")
        }
        "ipv6" => ipv6(),
        "uuid" => "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "uri" => {
            let of = |more: &str| format!("(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%[0-9a-fA-F]{{2}})");
            let (user, name, segment, path, query) = (of(":"), of(""), of(":@"), of(":@/"), of(":@/?"));
            let authority = format!(r"//(?:{user}*@)?(?:{name}*|\[{}\])(?::[0-9]{{1,5}})?", ipv6());
            let middle = format!("(?:{authority}(?:/{path}*)?|/?{segment}{path}*)");
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]{{0,40}}:{middle}(?:\?{query}*)?(?:#{query}*)?")
        }
        _ => return None,
    };
    Some(format!("^{pattern}$"))
}

fn ipv6() -> String {
    let group = "[0-9a-fA-F]{1,4}";
    let exactly = |count: usize| vec![group; count].join(":");
    let at_most = |count: usize| match count {
        0 => String::new(),
        _ => format!("(?:{group}(?::{group}){{0,{}}})?", count - 1),
    };
    let shortened: Vec<_> = (0..8).map(|before| format!("{}::{}", exactly(before), at_most(7 - before))).collect();
    format!("(?:{}|{})", exactly(8), shortened.join("|"))
}

/// The lowest and the highest number of one of the formats that OpenAPI and schemars give to numbers.
pub fn bounds(format: &str) -> Option<(Option<i64>, Option<i64>)> {
    let (is_signed, bits) = match (format.strip_prefix("int"), format.strip_prefix("uint")) {
        (Some(bits), _) => (true, bits),
        (_, Some(bits)) => (false, bits),
        _ => return matches!(format, "float" | "double").then_some((None, None)),
    };
    let bits = match bits {
        "8" | "16" | "32" => bits.parse::<u32>().ok()?,
        "" | "64" => return Some(((!is_signed).then_some(0), None)),
        _ => return None,
    };
    let end = 1 << (bits - u32::from(is_signed));
    Some((Some(if is_signed { -end } else { 0 }), Some(end - 1)))
}
