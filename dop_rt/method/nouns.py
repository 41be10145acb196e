"""A vocabulary of common concrete nouns, used to learn style tokens and the background model without a label set."""

_COMMA_SEPARATED_NOUNS = (
    # Animals
    "cat, cow, sheep, pig, goat, rabbit, mouse, squirrel, deer, fox, wolf, bear, lion, tiger, monkey, camel, "
    "kangaroo, bat, whale, seal, shark, goldfish, octopus, crab, snail, frog, snake, lizard, turtle, duck, owl, "
    "parrot, eagle, penguin, hen, bee, ant, beetle, moth, spider, worm, puppy, pony, "
    # Plants
    "tree, bush, rose, tulip, daisy, fern, moss, cactus, palm, leaf, mushroom, wheat, seed, vine, log, "
    # Food
    "bread, cheese, egg, rice, noodles, soup, salad, steak, sausage, pie, biscuit, chocolate, ice cream, lemon, "
    "grape, strawberry, pear, tomato, potato, onion, pepper, nut, coffee, beer, milk, "
    # People
    "man, woman, child, baby, crowd, face, hand, foot, eye, doctor, soldier, farmer, dancer, athlete, cook, bride, "
    "skeleton, "
    # Clothes
    "shirt, dress, coat, trousers, hat, shoe, boot, sock, glove, scarf, belt, necklace, ring, wristwatch, "
    "spectacles, helmet, wallet, mask, "
    # Household
    "table, desk, stool, sofa, shelf, wardrobe, lamp, mirror, carpet, curtain, pillow, blanket, door, window, "
    "staircase, fireplace, bathtub, tap, towel, soap, comb, candle, basket, bucket, broom, plate, mug, kettle, "
    "saucepan, jar, stove, washing machine, fan, key, box, doll, "
    # Tools and machines
    "hammer, saw, drill, spanner, screw, chain, rope, ladder, shovel, axe, needle, pipe, cable, gear, engine, pump, "
    "battery, light bulb, circuit board, computer, printer, telephone, camera, radio, loudspeaker, microscope, "
    "telescope, syringe, pill, robot, sword, rifle, "
    # Transport
    "van, taxi, lorry, tractor, tram, scooter, ambulance, bulldozer, cart, wheel, ship, canoe, yacht, helicopter, "
    "jet, rocket, balloon, "
    # Sport and music
    "ball, racket, sledge, dumbbell, chessboard, dice, trophy, tent, swing, piano, violin, drum, trumpet, flute, "
    "bell, microphone, "
    # Print and graphics
    "newspaper, letter, envelope, notebook, pencil, map, chart, poster, sign, flag, coin, banknote, stamp, ticket, "
    "calendar, logo, screenshot, painting, statue, x-ray, "
    # Buildings and locations
    "cottage, skyscraper, castle, temple, tower, barn, warehouse, bridge, tunnel, fence, wall, roof, fountain, "
    "street, motorway, railway, harbour, airport, stadium, market, shop, restaurant, office, classroom, kitchen, "
    "bedroom, hospital, library, theatre, garden, playground, village, swimming pool, "
    # Nature and materials
    "mountain, valley, desert, beach, sea, island, waterfall, cave, swamp, glacier, volcano, cloud, sunset, moon, "
    "rainbow, lightning, snow, fire, smoke, rock, sand, mud, crystal, shell, feather, brick, wood, cloth, leather, "
    "rust"
)
NOUNS: tuple[str, ...] = tuple(_COMMA_SEPARATED_NOUNS.split(", "))
