/* libjpeg's accurate inverse DCT, as weights in 13-bit fixed point.
 *
 * Inputs, the sums of two inputs and the first pass's results have 16 bits, and products are summed modulo 2^32, as in
 * libjpeg-turbo's x86 code. No picture comes near those limits, but with them damaged data too decodes alike anywhere.
 */
#ifndef VIEWGRAIN_IDCT_H
#define VIEWGRAIN_IDCT_H

enum {
    FIRST_SHIFT = 11,
    SECOND_SHIFT = 18,
    UNIT = 1 << 13,
    /* Even part: two rotations of inputs 2 and 6. */
    OUTER_2 = 10703,
    OUTER_6 = 4433,
    INNER_2 = 4433,
    INNER_6 = -10704,
    /* Odd part: two terms that are shared, of the sums of inputs 3 and 7, and of 1 and 5. */
    SHARED_A_37 = 9633,
    SHARED_A_15 = 6437,
    SHARED_B_37 = -6436,
    SHARED_B_15 = 9633,
    /* And each output's own. */
    ODD_0_1 = 4926,
    ODD_0_7 = -7373,
    ODD_1_3 = 4177,
    ODD_1_5 = -20995,
    ODD_2_3 = -20995,
    ODD_2_5 = -4176,
    ODD_3_1 = -7373,
    ODD_3_7 = -4927,
};

#endif
