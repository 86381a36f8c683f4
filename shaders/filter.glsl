// A causal filter over one channel. The shader defines `float unfiltered(uint row, uint channel)` before it includes
// this.

// Where a state keeps a channel's last inputs, from the oldest.
struct History {
    uint first, stride;
};

// `weights` is [tap][channels]. A span's last row also leaves the inputs that the next span needs.
float filter_channel(State state, History history, Address weights, uint taps, uint channels, uint row, uint channel) {
    float sum = 0.0;
    for (uint tap = 0; tap < taps; tap++) {
        // Tokens count from the first that the state remembers.
        uint token = row - state.first_row + tap, remembered = taps - 1;
        float x = token >= remembered ? unfiltered(state.first_row + token - remembered, channel)
                                      : earlier_value(state, history.first + token * history.stride);
        sum = fma(Floats(weights).at[tap * channels + channel], x, sum);
        if (row + 1 == state.end_row && tap > 0)
            OutFloats(state.after).at[history.first + (tap - 1) * history.stride] = x;
    }
    return sum;
}
