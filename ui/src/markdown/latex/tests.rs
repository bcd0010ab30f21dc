use super::Formula;

fn inline(tex: &str) -> Option<String> {
    Formula::parse(tex)?.inline()
}

#[track_caller]
fn assert_inline(cases: &[(&str, &str)]) {
    let shown: Vec<_> = cases.iter().map(|(tex, _)| (*tex, inline(tex).unwrap_or_default())).collect();
    let wrong: Vec<_> = shown.iter().zip(cases).filter(|(shown, case)| shown.1 != case.1).map(|it| it.0).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[track_caller]
fn assert_display(tex: &str, width: usize, rows: &[&str]) {
    let shown = Formula::parse(tex).unwrap().display(width).unwrap();
    assert!(shown == rows, "{tex} is shown as\n{}", shown.join("\n"));
}

#[test]
fn symbols_are_spaced_as_tex_spaces_them() {
    assert_inline(&[
        (r"\alpha^2\le\beta", "α² ≤ β"),
        (r"-a-(-b)=\pm c", "−a − (−b) = ±c"),
        (r"f:A\to B", "f : A → B"),
        (r"x:=1{,}000.5\times10^{-3}", "x := 1,000.5 × 10⁻³"),
        (r"\forall x\in\mathbb{R},\ |-x|\not<0", "∀x ∈ ℝ, |−x| ≮ 0"),
        (r"\sin^2\theta+2\cos(x)", "sin² θ + 2 cos(x)"),
        (r"O(n log n)", "O(n log n)"),
        (r"P(A|B) \ne P(A \mid B)", "P(A|B) ≠ P(A ∣ B)"),
        (r"\left\| x \right\|_2 \in \left[0, \infty\right)", "‖x‖₂ ∈ [0, ∞)"),
        (r"\left( x \rightarrow 0 \right)", "(x → 0)"),
        (r"a \equiv b \pmod{n}, a \bmod n", "a ≡ b (mod n), a mod n"),
        (r"9.8\,\mathrm{m/s}^2 \text{ or 50\% of \$5}", "9.8 m/s² or 50% of $5"),
        (r"50% + 1", "50% + 1"),
        (r"\$12,\!000,\! 003", "$12,000,003"),
        (r"\ket{0}\bra{\psi}", "|0⟩⟨ψ|"),
        (r"\operatorname{Var}(X) \tag{2}", "Var(X)    (2)"),
        (r"\boxed{\color{red} 42}", "⟦42⟧"),
        (r"5 \text{kg} \text{if} x = \text{H}_2\text{O}", "5 kg if x = H₂O"),
        (r"{\displaystyle {{x}^{2}} + \sin{2x} = {y}^3 + n! = 1{,}5}", "x² + sin 2x = y³ + n! = 1,5"),
    ]);
}

#[test]
fn scripts_are_small_where_unicode_has_the_characters_and_grouped_where_not() {
    assert_inline(&[
        (r"\sum_{i=1}^n x_i^2", "∑ᵢ₌₁ⁿ xᵢ²"),
        (r"\int_0^\infty e^{-x^2}\,dx", "∫₀^∞ e^(−x²) dx"),
        (r"\lim_{x\to0} f'(x)", "lim_(x→0) f′(x)"),
        (r"x^{1/2} + e^{i\pi}", "x^(1/2) + e^(iπ)"),
        (r"v_{\text{avg}}t + a_{i,j} + x_by", "v_avg t + aᵢ,ⱼ + x_b y"),
        (r"90^\circ, A^\top A^{-1}, z^*w", "90°, AᵀA⁻¹, z* w"),
        (r"x^2{}^{14}C", "x² ¹⁴C"),
        (r"p_\theta(x) = m c^2 dt", "p_θ(x) = mc² dt"),
    ]);
}

#[test]
fn fractions_and_roots_keep_their_grouping() {
    assert_inline(&[
        (r"\frac{-b \pm \sqrt{b^2-4ac}}{2a}", "(−b ± √(b² − 4ac))/(2a)"),
        (r"\frac12 + \frac{dy}{dx} - \frac{\partial^2 u}{\partial x^2}", "1/2 + dy/dx − ∂²u/∂x²"),
        (r"\frac{1}{2}mv^2 + \frac{a}{b}c", "½mv² + (a/b)c"),
        (r"2\frac{3}{7} \div \frac{a}{b}", "2³⁄₇ ÷ (a/b)"),
        (r"\frac{\sin x}{x} + \sin\frac{x}{2}", "(sin x)/x + sin(x/2)"),
        (r"\frac{n!}{k!(n-k)!} = \binom{n}{k}", "n!/(k!(n − k)!) = C(n, k)"),
        (r"\frac{\text{total cost}}{\text{km/h}}", "(total cost)/(km/h)"),
        (r"6 \div -\frac{a}{b} - \frac{a}{b}", "6 ÷ −(a/b) − a/b"),
        (r"1 : \frac{a}{b}", "1 : (a/b)"),
        (r"\sin\frac{x}{2}\cos\frac{x}{2}\,dx", "sin(x/2) cos(x/2) dx"),
        (r"\left.\frac{x^3}{3}\right|_0^1", "(x³/3)|₀¹"),
        (r"2\sqrt{3} + \sqrt{2}x + x\sqrt[n]{y} + \sqrt[3]{8}", "2√3 + (√2)x + x(ⁿ√y) + ∛8"),
    ]);
}

/// The letters are those of the Unicode chart Mathematical Alphanumeric Symbols.
#[test]
fn fonts_and_accents_have_their_own_characters() {
    assert_inline(&[
        (r"\mathbb{NZEk1} \mathcal{LOz} \mathfrak{gR}", "ℕℤ𝔼𝕜𝟙ℒ𝒪𝓏𝔤ℜ"),
        (r"\mathbf{Az0}\boldsymbol{\alpha\omega\Omega} = \mathbf{42}", "𝐀𝐳𝟎𝛂𝛚𝛀 = 42"),
        (r"\hat{\beta_0} + \bar x + \vec{v} + \ddot{y}", "β\u{302}₀ + x\u{304} + v\u{20d7} + y\u{308}"),
        (r"0.\overline{36}", "0.3\u{305}6\u{305}"),
    ]);
}

#[test]
fn a_grid_on_one_line_has_commas_and_semicolons() {
    assert_inline(&[
        (r"\begin{bmatrix} 1 & -2 \\ a+b & 4 \\ \end{bmatrix}^T", "[1, −2; a + b, 4]ᵀ"),
        (r"\begin{cases} x, & x > 0 \\[2pt] 0 & \text{otherwise} \end{cases}", "{x, x > 0; 0, otherwise}"),
    ]);
}

#[test]
fn what_is_unknown_broken_or_in_doubt_is_not_typeset() {
    for tex in [
        r"a + \unknown",
        r"\frac{a}",
        r"{a",
        r"a}",
        r"\left( a",
        r"x^2^3",
        r"2^10",
        r"x^(n+1)",
        r"x^-1",
        r"-2 \\le x",
        r"{a+b}^2",
        r"{2x}^2",
        r"1/{2a}",
        r"-{a+b}",
        r"A = {1, 2, 3}",
        r"x \in {0,1}",
        r"A \cap B = {3}",
        r"A \cap B = {}",
        r"\sqrt(x+1)",
        r"\sqrt 25",
        r"\frac(a)(b)",
        r"x != 0",
        r"x -> 0",
        r"x**2",
        r"\alpha = 1e-3",
        r"\sin\frac{n\pi}{L}x",
        r"\cos\sqrt{k}\,t",
        r"\exp\frac{a}{b}\sqrt{x}",
        r"file_name",
        r"a % b",
        r"\text{a $b$}",
        r"\def\a{\a\a}\a",
        r"\sideset{_1}{_2}\sum",
        r"{a \over b}",
        r"\overline{a + b}",
        r"\overset{a}{X}",
        r"\begin{pmatrix} 1,2 & 3 \end{pmatrix}",
        r"\begin{pmatrix} 1 \end{bmatrix}",
        r"\,",
        "a\x1b[2J",
    ] {
        assert_eq!(inline(tex), None, "{tex}");
    }
}

#[test]
fn a_display_stacks_fractions_limits_and_scripts() {
    let roots = r"x = \frac{-b \pm \sqrt{b^2-4ac}}{2a}";
    assert_display(roots, 40, &["     −b ± √(b² − 4ac)", "x = ──────────────────", "            2a"]);
    assert_display(roots, 19, &["x = (−b ± √(b² − 4ac))/(2a)"]);
    assert_display(r"\sum_{k=0}^{\infty} -\frac1k", 40, &[" ∞     1", " ∑  − ───", "k=0    k"]);
    assert_display(r"e^{i\pi} + x^2", 40, &[" iπ", "e   + x²"]);
    assert_display(r"(\frac{a}{b})^2", 40, &["⎛ a ⎞²", "⎜───⎟", "⎝ b ⎠"]);
    assert_display(r"\boxed{x = 2}", 40, &["┌───────┐", "│ x = 2 │", "└───────┘"]);
    assert_display(
        r"\underbrace{a + b}_{n} = \overline{c + d}",
        40,
        &["        _____", "a + b = c + d", "╰───╯", "  n"],
    );
}

#[test]
fn a_display_lines_up_matrices_cases_and_equations() {
    assert_display(
        r"A = \begin{pmatrix} 1 & -2 \\ 30 & \frac12 \end{pmatrix}",
        40,
        &["A = ⎛  1   −2 ⎞", "    ⎝ 30  1/2 ⎠"],
    );
    assert_display(
        r"\left[\begin{array}{cc|c} 1 & 0 & 5 \\ \hline 0 & 1 & 6 \end{array}\right]",
        40,
        &["⎡ 1  0 │ 5 ⎤", "⎢ ─────┼── ⎥", "⎣ 0  1 │ 6 ⎦"],
    );
    assert_display(
        r"|x| = \begin{cases} x & x \ge 0 \\ -x & \text{else} \end{cases}",
        40,
        &["      ⎧ x   x ≥ 0", "|x| = ⎨", "      ⎩ −x  else"],
    );
    let steps = r"\begin{aligned} (a+b)^2 &= c \\ &= d + e + f \end{aligned}";
    assert_display(steps, 40, &["(a + b)² = c", "         = d + e + f"]);
    assert_display(steps, 14, &["(a + b)² = c", "= d + e + f"]);
    assert_display(r"a + b = c + d = e + f", 14, &["a + b = c + d", "  = e + f"]);
}

#[test]
fn a_formula_past_a_limit_is_refused() {
    assert!(Formula::parse(&"x".repeat(4000)).is_some() && Formula::parse(&"x".repeat(4001)).is_none());
    for (open, close) in [("{", "}"), ("(", ")"), (r"\sqrt", ""), ("x^{", "}"), (r"\left(", r"\right)")] {
        let nested = |depth: usize| Formula::parse(&format!("{} x{}", open.repeat(depth), close.repeat(depth)));
        assert!(nested(30).is_some_and(|it| it.display(80).is_some()) && nested(33).is_none(), "{open}");
    }
}

#[test]
fn any_mix_of_commands_is_refused_or_laid_out() {
    let pieces = r"{ } { } ( ) | ^ _ ' & \\ x 1 - = , 漢 \frac \sqrt [ ] \hat \overline \left \right . \sum \boxed \text{a} \, \not \binom \underbrace \hline \begin{cases} \end{cases} \begin{array}{|c|} \end{array} \sin \char \é";
    let (pieces, mut random) = (pieces.split(' ').collect::<Vec<_>>(), fastrand::Rng::with_seed(3));
    let mut laid_out = 0;
    for _ in 0..30_000 {
        let tex: Vec<&str> = (0..random.usize(1..9)).map(|_| *random.choice(&pieces).unwrap()).collect();
        let Some(formula) = Formula::parse(&tex.join(" ")) else { continue };
        for shown in formula.inline().into_iter().chain(formula.display(random.usize(..30)).map(|it| it.concat())) {
            assert_eq!(shown.matches('漢').count(), tex.iter().filter(|it| **it == "漢").count(), "{tex:?}: {shown}");
            laid_out += 1;
        }
    }
    assert!(laid_out > 3000, "{laid_out}");
}

const VALUES: [(&str, char, f64); 3] = [("a", 'a', 1.3), ("b", 'b', 0.7), (r"\pi ", 'π', std::f64::consts::PI)];

/// A random product, with its value.
fn product(random: &mut fastrand::Rng, depth: usize) -> (String, f64) {
    if depth == 0 {
        let (tex, _, value) = VALUES[random.usize(..VALUES.len())];
        return (tex.to_owned(), value);
    }
    let (p, p_value) = product(random, depth - 1);
    let shallower = random.usize(..depth);
    let (q, q_value) = product(random, shallower);
    let (sum, sum_value) = if random.bool() { (format!("{p}+{q}"), p_value + q_value) } else { (p.clone(), p_value) };
    match random.usize(..9) {
        0 => (format!("{p}{q}"), p_value * q_value),
        1 => (format!(r"{p}\cdot {q}"), p_value * q_value),
        2 => (format!(r"\frac{{{sum}}}{{{q}}}"), sum_value / q_value),
        3 => (format!(r"\frac{{{q}}}{{{sum}}}"), q_value / sum_value),
        4 => (format!(r"\sqrt{{{sum}}}"), sum_value.sqrt()),
        5 => (format!("b^{{{sum}}}"), VALUES[1].2.powf(sum_value)),
        6 => (format!(r"\left({sum}\right)^{{{q}}}"), sum_value.powf(q_value)),
        7 => (format!(r"{{\frac{{{p}}}{{{q}}}}}^a "), (p_value / q_value).powf(VALUES[0].2)),
        _ => (format!(r"\sqrt{{{p}}}^b "), p_value.sqrt().powf(VALUES[1].2)),
    }
}

/// Works out a line as a person would. Some take `a/bc` and `√ab` to divide by and root the whole product.
struct Reader {
    rest: Vec<char>,
    is_greedy: bool,
}

impl Reader {
    fn value(line: &str, is_greedy: bool) -> f64 {
        let mut reader = Self { rest: line.chars().rev().filter(|c| *c != ' ').collect(), is_greedy };
        let value = reader.sum();
        assert!(reader.rest.is_empty(), "{line}");
        value
    }

    fn eat(&mut self, c: char) -> bool {
        self.rest.pop_if(|next| *next == c).is_some()
    }

    fn has_factor(&self) -> bool {
        self.rest.last().is_some_and(|c| "abπ(√".contains(*c))
    }

    fn sum(&mut self) -> f64 {
        let mut value = self.operand();
        loop {
            if self.eat('+') {
                return value + self.sum();
            } else if self.eat('/') {
                value /= self.operand();
            } else if self.eat('·') || self.has_factor() {
                value *= self.operand();
            } else {
                return value;
            }
        }
    }

    fn operand(&mut self) -> f64 {
        let value = if self.eat('√') { self.radicand().sqrt() } else { self.power() };
        if self.is_greedy && self.has_factor() { value * self.operand() } else { value }
    }

    /// Parentheses end a radicand for every reader.
    fn radicand(&mut self) -> f64 {
        if self.rest.last() == Some(&'(') { self.power() } else { self.operand() }
    }

    fn power(&mut self) -> f64 {
        let base = self.primary();
        if self.eat('^') {
            return base.powf(self.primary());
        }
        let mut raised = String::new();
        while let Some((_, plain)) = "ᵃᵇ⁺⁽⁾".chars().zip("ab+()".chars()).find(|(small, _)| self.eat(*small))
        {
            raised.push(plain);
        }
        if raised.is_empty() { base } else { base.powf(Self::value(&raised, self.is_greedy)) }
    }

    fn primary(&mut self) -> f64 {
        if self.eat('(') {
            let value = self.sum();
            assert!(self.eat(')'));
            return value;
        }
        VALUES.iter().find(|(_, letter, _)| self.eat(*letter)).expect("an operand").2
    }
}

#[test]
fn a_line_has_the_value_of_its_formula_however_it_is_read() {
    let mut random = fastrand::Rng::with_seed(4);
    for round in 0..3000 {
        let (tex, value) = product(&mut random, 1 + round % 3);
        let line = inline(&tex).unwrap_or_else(|| panic!("{tex} is not typeset"));
        for read in [false, true].map(|is_greedy| Reader::value(&line, is_greedy)) {
            assert!(read == value || (read / value - 1.0).abs() < 1e-9, "{tex} is {value}, but {line} is {read}");
        }
    }
}
