//! The `strftime_now` function of chat templates, in UTC and English whatever the host's locale.

use std::time::{SystemTime, UNIX_EPOCH};

use minijinja::{Error, ErrorKind, State};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
/// From the weekday of 1 January 1970.
const WEEKDAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

/// The template variable that fixes the time, in seconds since 1970.
pub(crate) const TIME_VARIABLE: &str = "unix_time";
/// The end of the year 9999.
pub(crate) const LAST_UNIX_TIME: u64 = 253_402_300_799;

pub(crate) fn unix_time_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().min(LAST_UNIX_TIME)
}

pub(super) fn now(state: &State, format: &str) -> Result<String, Error> {
    let Some(fixed) = state.lookup(TIME_VARIABLE) else { return strftime(format, unix_time_now()) };
    let seconds = u64::try_from(fixed).ok().filter(|&seconds| seconds <= LAST_UNIX_TIME).ok_or_else(|| {
        Error::new(ErrorKind::InvalidOperation, format!("{TIME_VARIABLE} must be from 0 to {LAST_UNIX_TIME}"))
    })?;
    strftime(format, seconds)
}

struct Date {
    year: u64,
    /// From 0.
    month: usize,
    /// From 1.
    day: u64,
}

fn date(mut days: u64) -> Date {
    let mut year = 1970;
    let mut month = 0;
    loop {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let length = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if days < length {
            return Date { year, month, day: days + 1 };
        }
        days -= length;
        month += 1;
        if month == MONTHS.len() {
            year += 1;
            month = 0;
        }
    }
}

fn strftime(format: &str, seconds: u64) -> Result<String, Error> {
    let days = seconds / 86_400;
    let Date { year, month, day } = date(days);
    let weekday = WEEKDAYS[(days % 7) as usize];
    let hour = seconds / 3600 % 24;
    let mut out = String::new();
    let mut characters = format.chars().peekable();
    while let Some(character) = characters.next() {
        if character != '%' {
            out.push(character);
            continue;
        }
        let width = if characters.next_if_eq(&'-').is_some() { 1 } else { 2 };
        let number = |value: u64| format!("{value:0width$}");
        out += &match characters.next().unwrap_or('%') {
            'Y' => number(year),
            'y' => number(year % 100),
            'm' => number(month as u64 + 1),
            'B' => MONTHS[month].into(),
            'b' => MONTHS[month][..3].into(),
            'd' => number(day),
            'e' => format!("{day:width$}"),
            'A' => weekday.into(),
            'a' => weekday[..3].into(),
            'H' => number(hour),
            'I' => number((hour + 11) % 12 + 1),
            'p' => if hour < 12 { "AM" } else { "PM" }.into(),
            'M' => number(seconds / 60 % 60),
            'S' => number(seconds % 60),
            'F' => strftime("%Y-%m-%d", seconds)?,
            'T' => strftime("%H:%M:%S", seconds)?,
            '%' => "%".into(),
            other => return Err(Error::new(ErrorKind::InvalidOperation, format!("strftime_now has no %{other}"))),
        };
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::strftime;

    #[test]
    fn dates_read_as_the_date_command_prints_them() {
        let format = "%a %A %-d %d %e %b %B %y %F %T %I%p %%";
        let leap_day = "Thu Thursday 29 29 29 Feb February 24 2024-02-29 12:34:56 12PM %";
        assert_eq!(strftime(format, 1_709_210_096).unwrap(), leap_day);
        let after_no_leap_day = "Mon Monday 1 01  1 Mar March 00 2100-03-01 00:00:00 12AM %";
        assert_eq!(strftime(format, 4_107_542_400).unwrap(), after_no_leap_day);
        assert!(strftime("%Q", 0).is_err());
    }
}
